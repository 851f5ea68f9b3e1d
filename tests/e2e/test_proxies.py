"""The examples of docs/https.md, in the real nginx and Caddy."""

import json
import os
import re
import shutil
import socket
import ssl
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.support.certificates import certificate
from tests.support.server import HI, Server, llamayard, wait_for

NAME = "llm.example.com"
PATH = os.pathsep.join((os.environ["PATH"], "/usr/sbin"))


def example(language, replacements):
    text = re.search(
        rf"```{language}\n(.*?)```", (Path(__file__).parents[2] / "docs/https.md").read_text(), re.S
    )[1]
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, str(new))
    return text


def nginx(folder, port, upstream, chain, key):
    replacements = {"listen 443": f"listen 127.0.0.1:{port}", "127.0.0.1:8080": upstream}
    replacements |= {"/etc/ssl/llm/fullchain.pem": chain, "/etc/ssl/llm/privkey.pem": key}
    folders = "".join(
        f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {}\n"
        f"http {{ access_log off; {folders}\n{example('nginx', replacements)} }}"
    )
    return ["-p", folder, "-c", "nginx.conf", "-e", "stderr"]


def caddy(folder, port, upstream, chain, key):
    site = f"https://{NAME}:{port}, https://127.0.0.1:{port} {{\nbind 127.0.0.1\ntls {chain} {key}"
    options = "{\nadmin off\nauto_https off\nocsp_stapling off\n}\n"
    (folder / "Caddyfile").write_text(
        options + example("caddyfile", {f"{NAME} {{": site, "127.0.0.1:8080": upstream})
    )
    return ["run", "--config", folder / "Caddyfile"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("proxied"), ALLOWED_HOSTS=NAME)
    server.add_scripted("hello", {"tokens": ["Hel", "lo"]})
    # A buffer of 4 KiB would take longer to fill than the client waits.
    server.add_scripted("endless", {"tokens": ["a"], "repeat": 10**6, "delay_s": 0.5})
    yield server.start()
    server.stop()


@pytest.fixture(scope="module", params=[nginx, caddy])
def proxy(request, server, tmp_path_factory):
    """A client of the proxy, which asks for the example's host name."""
    if not (program := shutil.which(request.param.__name__, path=PATH)):
        pytest.skip(f"needs {request.param.__name__}")
    folder = tmp_path_factory.mktemp("proxy")
    chain, key = certificate(folder, names=f"DNS:{NAME},IP:127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = request.param(folder, port, f"127.0.0.1:{server.port}", chain, key)
    process = subprocess.Popen([program, *arguments], cwd=folder, env={"HOME": folder})

    def is_listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_for(is_listening)
        with httpx.Client(
            base_url=f"https://127.0.0.1:{port}",
            headers={"host": f"{NAME}:{port}"},
            verify=ssl.create_default_context(cafile=chain),
            trust_env=False,
            timeout=60,
        ) as client:
            client.chain = chain
            yield client
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/api/chat"])
def test_tokens_arrive_at_once_and_leaving_cancels(server, proxy, path):
    with proxy.stream("POST", path, json={"model": "endless", "messages": HI, "stream": True}) as reply:
        received = next(chunks := reply.iter_bytes())
        # A buffer is sent on only when it is full.
        assert len(received) < 2048
        while b'"a"' not in received:
            received += next(chunks)
        assert len(server.get("/admin/requests")) == 1
    wait_for(lambda: not server.get("/admin/requests"))
    assert server.get("/admin/requests/recent")[0]["outcome"] == "cancelled"


def test_a_large_request_from_the_dashboards_origin_passes(proxy):
    body = json.dumps({"model": "hello", "messages": HI}) + " " * 2_000_000
    reply = proxy.post(
        "/v1/chat/completions", content=body, headers={"origin": f"https://{proxy.headers['host']}"}
    )
    assert reply.json()["choices"][0]["message"]["content"] == "Hello"


def test_urls_in_replies_lead_through_the_proxy(proxy, server):
    job = proxy.post("/models/apply", json={"id": "nonesuch"}).json()
    assert job["status"].startswith(f"https://{proxy.headers['host']}/")


def test_commands_work_through_the_proxy(proxy, tmp_path):
    env = {"ADDRESS": proxy.base_url, "SSL_CERT_FILE": proxy.chain}
    assert "endless" in llamayard("ls", cwd=tmp_path, env=env).stdout
