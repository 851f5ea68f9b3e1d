import shutil
import socket
import ssl
import subprocess
from pathlib import Path

import pytest

from gateway import tls
from gateway.cli.client import Client
from gateway.errors import YardError
from gateway.settings import Settings, values
from tests.support.certificates import certificate
from tests.support.server import HI, Server, clean_environment, llamayard, wait_for


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """An authority, and a chain and key that it has issued for the name localhost alone."""
    folder = tmp_path_factory.mktemp("tls")
    authority = certificate(folder, "authority")
    chain, key = certificate(folder, issuer=authority, names="DNS:localhost")
    chain.write_text(chain.read_text() + authority[0].read_text())
    return authority, chain, key


@pytest.fixture(scope="module")
def server(tmp_path_factory, files):
    _, chain, key = files
    folder = tmp_path_factory.mktemp("https")
    flags = "--tls-cert", shutil.copy(chain, folder), "--tls-key", shutil.copy(key, folder)
    server = Server(folder, *flags, API_KEY="secret")
    server.add_scripted("hello", {"tokens": ["Hel", "lo"]})
    server.add_scripted("endless", {"tokens": ["a"], "repeat": 10**6, "delay_s": 0.02})
    server.start().http.headers["authorization"] = "Bearer secret"
    yield server
    server.stop()


def test_a_stream_flows_and_is_cancelled_when_its_client_leaves(server):
    assert server.url.startswith("https://")
    body = {"model": "endless", "messages": HI, "stream": True}
    with server.http.stream("POST", "/v1/chat/completions", json=body) as reply:
        assert next(reply.iter_lines()).startswith("data: ")
    wait_for(lambda: [each["outcome"] for each in server.get("/admin/requests/recent")] == ["cancelled"])


def test_commands_reach_the_server_by_its_certificate_or_by_its_name(server, files):
    authority, chain, _ = files
    assert server.cli("run", "hello", "Hi", "--tls-cert", chain).stdout.strip() == "Hello"
    env = {"API_KEY": "secret", "SSL_CERT_FILE": authority[0], "ADDRESS": f"https://localhost:{server.port}"}
    assert "hello" in llamayard("ps", cwd=server.folder, env=env).stdout


def test_a_command_without_the_certificate_says_so_and_reads_no_folder(server):
    result = server.cli("ls")
    assert (result.returncode, result.stdout) == (1, "")
    assert "speaks only HTTPS" in result.stderr
    assert "--tls-cert" in result.stderr


def test_no_other_certificate_of_the_same_authority_is_trusted(server, files, tmp_path):
    other, _ = certificate(tmp_path, issuer=files[0])
    other.write_text(other.read_text() + files[0][0].read_text())
    for settings in (
        Settings(address=("127.0.0.1", server.port), tls_cert=other),
        Settings(address=values.address(f"https://localhost:{server.port}")),
    ):
        with pytest.raises(YardError, match="is not trusted"):
            Client(settings).call("GET", "/healthz")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_containers_health_check_speaks_tls(server, files):
    environment = clean_environment(ADDRESS=f":{server.port}", TLS_CERT=files[1])
    subprocess.run(
        [Path(__file__).parents[2] / "docker/healthcheck.sh"], env=environment, check=True, timeout=60
    )


def test_a_renewed_certificate_is_used_once_its_key_is_there(server, files, tmp_path):
    def presented():
        return ssl.get_server_certificate(("127.0.0.1", server.port), timeout=60)

    old, (chain, key) = presented(), certificate(tmp_path)
    shutil.copy(chain, server.folder)
    assert presented() == old
    assert "the old certificate stays in use" in server.log
    shutil.copy(key, server.folder)
    assert presented() == chain.read_text() != old


def test_an_idle_client_does_not_hold_up_the_stop(server):
    server.stop()
    # uvicorn logs this when the grace period runs out.
    assert "timeout graceful shutdown exceeded" not in server.log


def test_unusable_files_are_named(files, tmp_path):
    (_, other_key), chain, key = files
    locked = tmp_path / "locked.key"
    subprocess.run(
        ["openssl", "pkey", "-in", key, "-out", locked, "-aes128", "-passout", "pass:word"], check=True
    )
    for given, message in [
        ({"tls_key": key}, "TLS_CERT is not set"),
        ({"address": values.address("https://localhost")}, "TLS_CERT is not set"),
        ({"tls_cert": tmp_path / "gone"}, "TLS_CERT: .*gone cannot be read"),
        ({"tls_cert": key, "tls_key": chain}, "TLS_CERT: .*server.key holds no certificate"),
        ({"tls_cert": chain}, "TLS_KEY: .* holds no private key"),
        ({"tls_cert": chain, "tls_key": tmp_path}, "TLS_KEY: .* cannot be read"),
        ({"tls_cert": chain, "tls_key": other_key}, "cannot be used with the certificate"),
        ({"tls_cert": chain, "tls_key": locked}, "passphrase"),
    ]:
        with pytest.raises(YardError, match=message):
            tls.server_context(Settings(**given))


def test_one_file_as_windows_saves_it_may_hold_both(files, tmp_path):
    _, chain, key = files
    (both := tmp_path / "both.pem").write_text(
        key.read_text() + chain.read_text(), "utf-8-sig", newline="\r\n"
    )
    assert tls.server_context(Settings(tls_cert=both))


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("https://a.test/", ("a.test", 443)),
        ("https://a.test:8", ("a.test", 8)),
        ("https://[::1]", ("::1", 443)),
    ],
)
def test_https_addresses(text, address):
    assert values.address(text) == address
    assert tls.uses_tls(Settings(address=values.address(text)))


def test_only_flags_give_the_host_and_the_port(serve, files):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        stray = {"HOST": "127.0.0.2", "PORT": port}
        server = serve("--port", "0", ADDRESS=f"127.0.0.1:{port}", **stray)
    assert f"listening on http://127.0.0.1:{server.port}" in server.log
    found = llamayard("ps", "--host", "localhost", "--port", server.port, cwd=server.folder, env=stray)
    assert found.stdout.startswith("MODEL")
    with pytest.raises(YardError, match="does not speak HTTPS"):
        Client(Settings(address=("127.0.0.1", server.port), tls_cert=files[1])).call("GET", "/healthz")
