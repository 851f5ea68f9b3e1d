"""The admin routes, LocalAI's own routes, metrics and the OpenAPI document."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import wait_for


@pytest.fixture
def server(serve):
    server = serve(start=False)
    server.add_scripted("quick", nbatch=8)
    return server.start()


def samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    families = [family for family in families if "event_loop" not in family.name]
    return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}


def test_load_and_unload(server):
    assert server.workers() == []
    assert server.http.post("/admin/models/quick/load").json() == {"model": "quick", "loaded": True}
    assert [worker["state"] for worker in server.workers()] == ["ready"]
    assert server.http.post("/admin/models/quick/unload").json()["was_loaded"] is True
    wait_for(lambda: server.workers() == [])
    assert server.http.post("/admin/models/quick/unload").json()["was_loaded"] is False
    assert server.http.post("/admin/models/other/unload").status_code == 404


def test_load_to_memory_starts_a_worker_and_reports_a_wrong_name(serve):
    server = serve(start=False, LOAD_TO_MEMORY="missing,quick")
    server.add_scripted("quick")
    server.start()
    wait_for(lambda: [worker["state"] for worker in server.workers("quick")] == ["ready"])
    assert re.search(r"LOAD_TO_MEMORY: .*missing", server.log)


def test_the_listing_shows_warnings_and_broken_files(server):
    (server.models / "bad.yaml").write_text("name: bad\nparameters: [\n")
    bad, quick = server.get("/admin/models")
    assert "bad.yaml" in bad["error"]
    assert quick["error"] is None
    assert any("nbatch" in warning for warning in quick["warnings"])
    assert set(server.get("/admin/models/quick")) == {"config", "sources", "warnings"}


def test_localai_monitor_system_and_shutdown(server):
    assert server.http.get("/backend/monitor?model=quick").status_code == 404
    server.chat("quick").raise_for_status()
    monitor = server.http.request("GET", "/v1/backend/monitor", json={"model": "quick"}).json()
    assert monitor["state"] == 2
    assert monitor["memory"]["total"] > 10**6
    assert server.get("/system")["loaded_models"] == [{"id": "quick", "backend": "scripted"}]
    assert re.fullmatch(r"\d+\.\d+\.\d+", server.get("/version")["version"])
    assert server.http.post("/backend/shutdown", json={"model": "quick"}).status_code == 200
    assert server.http.post("/backend/shutdown", json={"model": "quick"}).status_code == 404


def test_metrics_count_what_happened_under_bounded_labels(server):
    server.add_scripted("doomed", {"exit_after": 1, "signal": "SIGSEGV"})
    before = {key: value for key, value in samples(server).items() if key[0].startswith("llamayard_")}
    assert set(before.values()) == {0}
    server.chat("quick").raise_for_status()
    assert server.chat("doomed").status_code == 502
    assert server.chat("made-up-name").status_code == 404
    server.http.post("/admin/models/quick/unload").raise_for_status()
    found = samples(server)
    assert {key for key in found if key[0].startswith("llamayard_")} == before.keys()
    assert found["llamayard_requests_total", "ok", "quick"] == 1
    assert found["llamayard_requests_total", "doomed", "worker_crashed"] == 1
    assert found["llamayard_tokens_total", "generated", "quick"] == 2
    assert found["llamayard_tokens_total", "prompt", "quick"] == 5
    assert found["llamayard_loads_total", "quick"] == 1
    assert found["llamayard_time_to_first_token_seconds_count", "quick"] == 1
    assert found["llamayard_time_per_token_seconds_count", "quick"] == 1
    assert found["llamayard_queue_depth", "quick"] == 0
    assert sum(value for key, value in found.items() if key[0] == "llamayard_crashes_total") == 1
    assert not any("made-up-name" in key for key in found)


def test_openapi_describes_each_dialect_and_its_references_resolve(server):
    document = server.get("/openapi.json")
    for path in ("/v1/chat/completions", "/v1/responses", "/api/chat", "/v1/messages", "/v1/embeddings"):
        assert document["paths"][path]["post"]["requestBody"]
    referenced = set(re.findall(r"#/components/schemas/([\w.-]+)", json.dumps(document)))
    assert referenced and referenced <= set(document["components"]["schemas"])
