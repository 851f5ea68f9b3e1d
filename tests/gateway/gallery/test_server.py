"""Preloads, routes and commands, through real processes."""

import json
import random
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.support.server import llamayard, wait_for

DATA = random.Random(0).randbytes(1024**2)
HALF = len(DATA) // 2


def shop(host, *entries):
    return json.dumps([{"name": "shop", "url": host.put("/index.yaml", list(entries))}])


def start(server, path="/models/apply", **body):
    return server.http.post(path, json=body).raise_for_status().json()["status"]


def finish(server, status_url):
    return wait_for(lambda: (job := server.get(status_url))["processed"] and job)


def model_ids(server):
    return [model["id"] for model in server.get("/v1/models")["data"]]


def wait_for_half(models):
    partial = models / ".tiny.gguf.partial"
    wait_for(lambda: partial.exists() and partial.stat().st_size == HALF)


def test_search_install_chat_and_delete(serve, host, entry):
    server = serve(GALLERIES=shop(host, entry(), entry("python", backend="vllm")))
    assert [each["name"] for each in server.get("/models/galleries")] == ["shop", "llamayard"]
    job = finish(server, start(server, id="shop@tiny", overrides={"context_size": 256}))
    assert (job["error"], job["message"], job["progress"]) == (None, "completed", 100)
    assert job["file_name"] == "tiny.gguf" and job["file_size"] == job["downloaded_size"] != ""
    assert server.get("/models/available?search=tiny&limit=1")[0]["installed"]
    assert server.chat("tiny", max_tokens=2).status_code == 200
    assert server.workers("tiny")[0]["context_size"] == 256

    failed = finish(server, start(server, id="python"))
    assert "'vllm'" in failed["error"] and failed["message"].startswith("error: ")
    assert "private address" in finish(server, start(server, url=f"{host.url}/index.yaml"))["error"]
    assert len(server.get("/models/jobs")) == 3
    assert server.http.get("/models/jobs/none").status_code == 404
    assert server.http.get("/models/available?limit=x").status_code == 400
    for body in ({}, {"id": "tiny", "name": "../x"}, {"id": "tiny", "files": [{}]}, {"id": ["tiny"]}):
        assert server.http.post("/models/apply", json=body).status_code == 400

    assert server.cli("rm", "tiny").returncode == 0
    assert model_ids(server) == [] and server.workers() == [] and not list(server.models.glob("tiny*"))
    assert "no model named" in finish(server, start(server, "/models/delete/tiny"))["error"]


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_download_outlives_a_restart(serve, host, entry, honours_range):
    host.honours_range, host.faults["/tiny.gguf"] = honours_range, [("hold", HALF)]
    server = serve(GALLERIES=shop(host, entry(data=DATA)))
    start(server, id="tiny")
    wait_for_half(server.models)
    assert model_ids(server) == []
    server.restart()
    assert finish(server, start(server, id="tiny"))["error"] is None
    assert host.gets("/tiny.gguf")[-1]["range"] == f"bytes={HALF}-"
    assert (server.models / "tiny.gguf").read_bytes() == DATA


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_or_a_cancel_fails_only_its_own_job(serve, host, entry):
    server = serve(GALLERIES=shop(host, entry(data=DATA)))
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (256 * 1024, limits[1]))
    assert "disk is full" in finish(server, start(server, id="tiny"))["error"]
    assert model_ids(server) == [] and not list(server.models.glob("*tiny*"))
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)

    host.faults["/tiny.gguf"] = [("hold", HALF)]
    status_url = start(server, id="tiny")
    wait_for_half(server.models)
    assert server.http.delete(status_url).json()["cancelled"]

    assert finish(server, start(server, id="tiny"))["error"] is None
    assert (server.models / "tiny.gguf").read_bytes() == DATA


def test_two_processes_download_once(serve, host, entry):
    host.faults["/tiny.gguf"] = [("hold", HALF)]
    server = serve(GALLERIES=shop(host, entry(data=DATA)))
    with ThreadPoolExecutor() as pool:
        pull = pool.submit(server.cli, "pull", "tiny")
        wait_for_half(server.models)
        jobs = [start(server, id="tiny"), start(server, id="tiny", name="twin")]
        wait_for(lambda: all(server.get(job)["phase"] == "waiting" for job in jobs))
        host.release.set()
        assert pull.result().returncode == 0
    assert [finish(server, job)["error"] for job in jobs] == [None, None]
    assert len(host.gets("/tiny.gguf")) == 1 and (server.models / "tiny.gguf").read_bytes() == DATA


def test_a_preload_listens_reports_and_starts_again_offline(serve, host, entry, gguf, tmp_path):
    ncnn = {
        "config_file": "backend: stablediffusion\nparameters: {model: stablediffusion_assets}",
        "files": [host.listed("stablediffusion_assets/a.param", b"a")],
    }
    host.put("/go-skynet/model-gallery/main/stablediffusion.yaml", ncnn)
    host.put(
        "/go-skynet/model-gallery/main/base.yaml", {"config_file": "parameters: {model: model, top_k: 80}"}
    )
    preload = [
        {"url": "github:go-skynet/model-gallery/stablediffusion.yaml"},
        {
            "url": "https://raw.githubusercontent.com/go-skynet/model-gallery/main/base.yaml",
            "name": "mine",
            "overrides": {"parameters": {"model": "mine.gguf"}},
        },
    ]
    more = [{"url": "oci://gemma:2b", "name": "gemma"}, 7, {"id": "tiny"}]
    (tmp_path / "preload.yaml").write_text(yaml.safe_dump(more))
    host.faults["/tiny.gguf"] = [("hold", 10)]
    server = serve(
        "other",
        start=False,
        GITHUB_MIRROR=host.url,
        GALLERIES=shop(host, entry(), entry("other")),
        PRELOAD_MODELS=json.dumps(preload),
        PRELOAD_MODELS_CONFIG=tmp_path / "preload.yaml",
    )
    (server.models / "mine.gguf").write_bytes(gguf)
    server.start(ready=False)
    wait_for(lambda: host.gets("/tiny.gguf"))
    assert [server.http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
    assert "preload is still installing" in server.chat("tiny").json()["error"]["message"]
    host.release.set()
    wait_for(lambda: server.http.get("/readyz").status_code == 200)
    errors = [failure["error"] for failure in server.get("/admin/preload")["failures"]]
    assert len(errors) == 2 and "oci://" in errors[0] and "item 2" in errors[1]
    assert errors[0] in server.log and errors[0] in server.chat("gemma").json()["error"]["message"]
    assert model_ids(server) == (installed := ["mine", "other", "stablediffusion", "tiny"])
    assert "ncnn files cannot load" in server.log and not host.gets("/stablediffusion_assets/a.param")

    config = server.models / "mine.yaml"
    config.write_text(edited := config.read_text().replace("80", "7"))
    host.requests.clear()
    server.restart()
    assert not host.requests and config.read_text() == edited and model_ids(server) == installed


def test_what_a_config_names_is_fetched_at_the_start_or_on_first_use(serve, host, entry, gguf):
    server = serve(start=False, GALLERIES=shop(host, entry()), AUTOLOAD_GALLERIES=True)
    server.add_scripted("early", download_files=[host.listed("extra/a.bin", DATA)])
    server.start()
    assert (server.models / "extra/a.bin").read_bytes() == DATA
    server.add_model("late", parameters={"model": host.put("/late.gguf", gguf)})
    with ThreadPoolExecutor() as pool:
        replies = pool.map(
            lambda name: server.chat(name, max_tokens=1), ["late", "late", "tiny", "tiny", "none"]
        )
    assert [reply.status_code for reply in replies] == [200, 200, 200, 200, 404]
    assert len(host.gets("/late.gguf")) == len(host.gets("/tiny.gguf")) == 1


def test_the_routes_can_be_switched_off(serve):
    server = serve(DISABLE_GALLERY_ENDPOINT=True)
    for path in ("/models/apply", "/models/delete/x"):
        assert server.http.post(path, json={"id": "x"}).status_code == 403


def test_the_commands_need_no_server(host, entry, tmp_path):
    env = {"GALLERIES": shop(host, entry() | {"description": "plain \x1b[31m text"})}

    def run(*arguments):
        return llamayard(*arguments, "--models-path", tmp_path / "there", cwd=tmp_path, env=env)

    pulled = run("pull", "tiny")
    assert "Installed tiny" in pulled.stdout and "Downloading tiny.gguf" in pulled.stderr
    table = run("search", "plain").stdout
    assert "yes, installed" in table and "\x1b" not in table
    host.close()
    assert run("pull", "tiny").returncode == 0
    assert "tiny.yaml, tiny.gguf" in run("rm", "tiny").stdout
    refused = run("pull", "oci://example/image")
    assert refused.returncode == 1 and "not supported" in refused.stderr and "Traceback" not in refused.stderr
