import json

import pytest

from gateway.doctor import models
from gateway.doctor.probe import Probe
from gateway.machine import Memory
from gateway.settings import Settings
from tests.support.headers import write_header
from tests.support.server import Server, llamayard
from tests.support.tiny_models import write_tiny_model

GIB = 1024**3


@pytest.fixture
def yard(tmp_path):
    """Folders with the tiny model `w.gguf`, and no server."""
    server = Server(tmp_path)
    write_tiny_model(server.models / "w.gguf")
    return server


def test_a_sound_setup_passes(yard):
    result = llamayard("doctor", cwd=yard.folder)
    assert result.returncode == 0, result.stdout + result.stderr
    for check in ("build", "kernels", "driver", "gpu", "cpu", "memory", "folders", "port", "model w.gguf"):
        assert f" {check}: " in result.stdout


def test_every_fault_is_found_and_has_a_remedy(yard):
    weights = {"parameters": {"model": "w.gguf"}}
    yard.add_model("wishful", threads=1000, nbatch=1, **weights)
    yard.add_model("huge", context_size=2_000_000_000, kv_pool=2_100_000_000, cache_type_k="f32", **weights)
    yard.add_model("absent", parameters={"model": "gone.gguf"})
    yard.add_model("remote", parameters={"model": "http://127.0.0.1:9/later.gguf"})
    yard.add_model("foreign", backend="vllm")
    write_header(yard.models / "future.gguf", "nonesuch")
    result = llamayard("doctor", "--json", cwd=yard.folder, env={"GO_TAGS": "tts"})
    findings = json.loads(result.stdout)
    for check, status, words in [
        ("settings", "warning", "GO_TAGS"),
        ("model wishful", "ok", "context of 2048"),
        ("model wishful", "warning", "threads is 1000"),
        ("model wishful", "warning", "parameters.batch"),
        ("model huge", "error", "in all"),
        ("model absent", "error", "gone.gguf is missing"),
        ("model remote", "warning", "yet to download later.gguf"),
        ("model foreign", "error", "'vllm'"),
        ("model future.gguf", "error", "nonesuch"),
    ]:
        found = [each["message"] for each in findings if (each["check"], each["status"]) == (check, status)]
        assert words in " ".join(found), (check, findings)
    assert all(each["remedy"] for each in findings if each["status"] != "ok")
    assert result.returncode == 1


def test_wishes_for_a_gpu_and_for_memory_that_is_in_use(yard):
    weights = {"parameters": {"model": "w.gguf"}}
    yard.add_model("needs", gpu_required=True, **weights)
    yard.add_model("wants", gpu_layers=70, **weights)
    settings = Settings(models_path=yard.models, threads=1)
    findings = list(models.examine(settings, Probe("1", "", ()), Memory(GIB, 1024)))
    assert [finding.status for finding in findings] == ["warning", "error", "warning", "warning"]
    assert "is free now" in findings[0].message
    assert "gpu_required is set" in findings[1].message
    assert "gpu_layers is 70" in findings[3].message


def test_without_a_working_build_or_a_model(yard):
    (finding,) = models.examine(Settings(models_path=yard.models), None, Memory(GIB, GIB))
    assert (finding.status, finding.remedy) == ("error", "Mend the build first")
    (finding,) = models.examine(Settings(models_path=yard.state), None, Memory(GIB, GIB))
    assert "llamayard pull" in finding.remedy
