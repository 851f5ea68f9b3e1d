"""Real workers, in a container whose memory a fixture describes."""

import asyncio
from contextlib import asynccontextmanager
from unittest.mock import Mock

import psutil
import pytest

from backends.protocol import worker_pb2 as pb
from gateway import machine
from gateway.catalog import Catalog
from gateway.errors import YardError
from gateway.fleet import Fleet
from gateway.fleet.launch.local import LocalLauncher
from gateway.settings import Settings
from tests.support.server import ServerFolder
from tests.support.supervision import TROUBLED, add_troubled

MIB = 1024**2


class Container(LocalLauncher):
    """Its workers use up its free memory, as a cgroup's would."""

    def __init__(self, free_mib):
        super().__init__()
        self.free_bytes, self.processes = free_mib * MIB, []

    async def launch(self, launch):
        process, spec = await super().launch(launch)
        self.processes.append(process)
        return process, spec

    def memory(self):
        used = sum(process.resident_bytes() for process in self.processes)
        return machine.Memory(4096 * MIB, self.free_bytes - used)


@pytest.fixture
def yard(tmp_path):
    """`async with yard(free_mib, name=weights_mib, ...)` gives a fleet and a way to find its models."""

    @asynccontextmanager
    async def create(free_mib, **sizes):
        folder = ServerFolder(tmp_path)
        for name, size_mib in sizes.items():
            with open(folder.models / f"{name}.bin", "wb") as weights:
                weights.write(b"sparse")
                weights.truncate(size_mib * MIB)
            add_troubled(folder, name, parameters={"model": f"{name}.bin"})
        backends = dict([TROUBLED.split(":", 1)])
        settings = Settings(models_path=folder.models, state_path=folder.state, python_backends=backends)
        fleet = Fleet(settings, Mock(), Container(free_mib))
        try:
            yield fleet, Catalog(settings).find
        finally:
            await fleet.aclose()

    return create


def loaded(fleet):
    return {worker["model"] for worker in fleet.workers()}


def test_a_model_that_cannot_fit_is_refused_with_both_numbers(yard):
    async def scenario():
        async with yard(512, small=1, large=1024) as (fleet, find):
            await fleet.load(find("small"))
            with pytest.raises(YardError, match=r"needs 1\.6 GiB .* at most 51\d\.\d MiB is available"):
                await fleet.load(find("large"))
            assert loaded(fleet) == {"small"}

    asyncio.run(scenario())


@pytest.mark.slow
def test_an_idle_model_is_evicted_for_memory_and_a_busy_one_is_waited_for(yard):
    async def scenario():
        # The large one fits only in the empty container.
        async with yard(370, small=1, large=200) as (fleet, find):
            async with fleet.run(find("small"), pb.Request(generate=pb.Generate())) as reply:
                loading = asyncio.create_task(fleet.load(find("large")))
                for _ in range(10):
                    await anext(reply)
                assert loaded(fleet) == {"small"}
            await loading
            assert loaded(fleet) == {"large"}

    asyncio.run(scenario())


def test_saved_prefixes_get_only_a_share_of_the_spare_memory(yard):
    async def scenario():
        async with yard(362, model=100) as (fleet, find):
            await fleet.load(find("model"))
            psutil.Process(fleet.workers()[0]["pid"]).kill()
            while not fleet.crashes():
                await asyncio.sleep(0.01)
            return int(fleet.crashes()[0]["settings"]["saved_cache"]["ram_bytes"])

    assert asyncio.run(scenario()) == pytest.approx(50 * MIB, rel=0.05)


def test_loads_that_begin_together_do_not_count_on_the_same_memory(yard):
    async def scenario():
        async with yard(500, first=200, second=200) as (fleet, find):
            loads = [asyncio.create_task(fleet.load(find(name))) for name in ("first", "second")]
            await asyncio.sleep(0)
            assert loaded(fleet) == {"first"}
            await asyncio.gather(*loads)

    asyncio.run(scenario())
