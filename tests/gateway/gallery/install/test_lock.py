import asyncio
import signal
import subprocess
import sys

import pytest

from gateway.errors import YardError
from gateway.gallery.install import lock

HOLDER = """
import asyncio, pathlib, sys
from gateway.gallery.install import lock

async def hold():
    async with lock.exclusive(pathlib.Path(sys.argv[1]), "the model m"):
        print("held", flush=True)
        await asyncio.sleep(120)

asyncio.run(hold())
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    for name, seconds in {"HEARTBEAT_S": 0.001, "POLL_S": 0.005, "SILENT_HOLDER_S": 0.25}.items():
        monkeypatch.setattr(lock, name, seconds)


@pytest.mark.slow
def test_holders_take_turns_however_long_each_needs_and_leave_no_file(tmp_path):
    events = []

    async def hold():
        async with lock.exclusive(tmp_path, "a.gguf"):
            events.append("in")
            await asyncio.sleep(2 * lock.SILENT_HOLDER_S)
            events.append("out")

    async def race():
        await asyncio.gather(hold(), hold(), hold())

    asyncio.run(race())
    assert events == ["in", "out"] * 3
    assert list((tmp_path / ".llamayard").iterdir()) == []


def test_a_frozen_holder_is_named_and_a_dead_one_frees_the_lock(tmp_path):
    async def take():
        async with lock.exclusive(tmp_path, "the model m"):
            return "taken"

    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline() == b"held\n"
            holder.send_signal(signal.SIGSTOP)
            with pytest.raises(YardError, match="holds the model m and has been frozen"):
                asyncio.run(take())
        finally:
            holder.kill()
    assert asyncio.run(take()) == "taken"
