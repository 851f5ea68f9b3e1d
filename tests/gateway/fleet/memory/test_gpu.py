"""What the gateway makes of the GPUs that ggml reports."""

import asyncio

import pytest

from backends.llama.device import Device
from backends.protocol import worker_pb2 as pb
from gateway.catalog import Catalog
from gateway.errors import YardError
from gateway.fleet import admission
from gateway.fleet.memory import gpu, gpu_fit
from gateway.fleet.model_queue import ModelQueue
from gateway.machine import Memory
from gateway.settings import Settings
from tests.gateway.fleet.memory.test_fit import GIB, LLAMA_8B
from tests.support.headers import write_header


def card(free_gib, shares_ram=False):
    return Device("Vulkan0", "", True, int(free_gib * GIB), 24 * GIB, shares_ram)


def test_free_memory_follows_the_workers_and_the_latest_report(monkeypatch):
    held, now = [], 0
    memory = gpu.GpuMemory(lambda: held, lambda: now)
    for free_gib in (20, 12):
        loaded = pb.Loaded(placement={"devices": [{"name": "Vulkan0", "weights_bytes": 5 * GIB}]})
        loaded.gpus.add(name="Vulkan0", free_bytes=free_gib * GIB, total_bytes=24 * GIB)
        held.append(loaded.placement)
        memory.note_load(loaded, now)
        assert memory.current() == [card(free_gib - 5)]
    held.pop()
    assert memory.current() == [card(12)]

    async def measured_again():
        done = asyncio.Event()
        assert not memory.is_fresh(now, done.set)
        await done.wait()
        return memory.is_fresh(now, done.set)

    monkeypatch.setattr(gpu, "probe", lambda: [card(3)])
    now = 60
    assert asyncio.run(measured_again())
    assert memory.current() == [card(3)]


class Machine:
    local = True

    def __init__(self, ram_gib):
        self.memory = lambda: Memory(256 * GIB, int(ram_gib * GIB))


def planned(folder, ram_gib, gpus, keys=""):
    header = {f".{key}": value for key, value in LLAMA_8B.items()} | {".context_length": 131072}
    write_header(folder / "w.gguf", "llama", header)
    (folder / "m.yaml").write_text(f"{{parameters: {{model: w.gguf}}, {keys}}}")
    model = Catalog(Settings(models_path=folder)).find("m")
    plan = admission.plan(ModelQueue(model), [], Machine(ram_gib), 0, gpus)
    return plan.fitted.spec.llama, gpu_fit.expected_context(model, plan.fitted.spec, plan.gpus)


def test_the_cache_is_sized_by_the_card_and_not_by_the_ram(tmp_path):
    llama, expected = planned(tmp_path, 200, [card(24)])
    assert 32768 < llama.context_size == expected <= llama.kv_pool <= 49152
    assert (llama.fit_context, llama.fit_kv_pool) == (True, True)


def test_the_published_context_foresees_what_a_small_card_gives_up(tmp_path):
    llama, expected = planned(tmp_path, 200, [card(3)])
    assert 8192 < expected < llama.context_size == 32768


def test_only_a_card_with_memory_of_its_own_adds_to_the_ram(tmp_path):
    assert planned(tmp_path, 3, [card(3)], "context_size: 32768")[1] == 32768
    with pytest.raises(YardError, match=r"at most 3\.0 GiB"):
        planned(tmp_path, 3, [card(3, shares_ram=True)], "context_size: 32768")
