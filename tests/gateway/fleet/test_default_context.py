"""The context that workers start with, as the free memory changes."""

from unittest.mock import Mock

import pytest

from backends.protocol import worker_pb2 as pb
from gateway.api.ollama.request import Options
from gateway.catalog import Catalog
from gateway.fleet.request_state import RequestState
from gateway.fleet.scheduler import Scheduler
from gateway.machine import Memory
from gateway.settings import Settings
from tests.gateway.fleet.memory.test_fit import GIB, LLAMA_8B
from tests.support.fake_fleet import FakeClock, FakeWorkers
from tests.support.headers import write_header


class Machine:
    local = True

    def __init__(self, folder):
        keys = {f".{key}": value for key, value in LLAMA_8B.items()} | {".context_length": 131072}
        write_header(folder / "w.gguf", "llama", keys)
        (folder / "m.yaml").write_text("{replicas: 2, gpu_layers: 0, parameters: {model: w.gguf}}")
        settings = Settings(models_path=folder)
        self.model, self.free_gib = Catalog(settings).find("m"), 32
        self.clock, self.started = FakeClock(), FakeWorkers()
        self.scheduler = Scheduler(settings, self, Mock(), self.started, self.clock)

    def memory(self):
        return Memory(256 * GIB, int(self.free_gib * GIB))

    def ask(self, num_ctx=None):
        model = Options(num_ctx=num_ctx).widen(self.model)
        req_state = RequestState(model, pb.Request(generate={}), None, self.clock)
        self.scheduler.submit(req_state)
        if self.started[-1].state == "loading":
            self.started[-1].finish_load()
        return req_state

    def published(self):
        return self.scheduler.context_size(self.model, {})

    def contexts(self):
        return [worker.context_size for worker in self.started]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    # The weights are only a header.
    monkeypatch.setattr("gateway.fleet.launch.preflight.problem", lambda *_: None)
    return Machine(tmp_path)


def test_the_published_context_follows_the_memory_only_until_the_load(machine):
    for machine.free_gib, context in ((0.1, None), (3, 16384), (128, 131072), (32, 61440)):
        assert machine.published() == context
    machine.scheduler.release(machine.ask())
    for machine.free_gib in (1, 128):
        machine.scheduler.release(machine.ask())
        assert [machine.published()] == machine.contexts() == [61440]


def test_a_replica_gets_the_same_context(machine):
    machine.ask()
    machine.free_gib = 128
    machine.ask()
    assert machine.contexts() == [61440, 61440]


def test_num_ctx_reloads_only_a_worker_that_is_too_small_and_then_serves_everyone(machine):
    for num_ctx in (None, 50000, 100000, None, 512, 100000):
        machine.scheduler.release(machine.ask(num_ctx))
    assert machine.contexts() == [61440, 100000]
    assert machine.published() == 100000


def test_a_listing_plans_once_for_configs_that_load_alike(machine, tmp_path):
    extras = {"twin": "system_prompt: Be brief, temperature: 0", "thrifty": "cache_type_k: q8_0"}
    for name, extra in extras.items():
        (tmp_path / f"{name}.yaml").write_text(f"{{{extra}, gpu_layers: 0, parameters: {{model: w.gguf}}}}")
    models, planned = Catalog(Settings(models_path=tmp_path)).models(), {}
    listed = {model.name: machine.scheduler.context_size(model, planned) for model in models}
    assert listed == {model.name: machine.scheduler.context_size(model, {}) for model in models}
    assert listed["m"] == listed["twin"] < listed["thrifty"]
    assert len(planned) == 2
