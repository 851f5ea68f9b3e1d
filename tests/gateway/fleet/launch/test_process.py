import asyncio
import os
import signal

import psutil

from backends.markers import PYTHON_STACKS_AGAIN
from gateway import machine
from gateway.environment import child_environment
from gateway.fleet.launch import output
from gateway.fleet.launch.process import ChildProcess
from tests.support.server import SCRIPTED

ENTRY = SCRIPTED.partition(":")[2]


def test_one_kill_for_memory_explains_one_sigkill(monkeypatch):
    counted = [4]
    monkeypatch.setattr(machine, "oom_kills", lambda: counted[0])
    monkeypatch.setattr(ChildProcess, "_oom_kills_explained", 0)
    before, starved, after = (ChildProcess(ENTRY, "model") for _ in range(3))

    def kill(process):
        os.kill(process.pid, signal.SIGKILL)
        return asyncio.run(process.wait())

    assert not kill(before).oom_killed
    counted[0] += 1
    assert kill(starved).oom_killed
    assert not kill(after).oom_killed


def test_a_worker_listens_in_a_private_folder_that_goes_with_it():
    process = ChildProcess(ENTRY, "model")
    try:
        folder = os.path.dirname(asyncio.run(process.address()).removeprefix("unix:"))
        assert os.stat(folder).st_mode & 0o777 == 0o700
        assert psutil.Process(process.pid).net_connections("inet") == []
    finally:
        asyncio.run(process.stop(grace_s=0))
    assert not os.path.exists(folder)


def test_a_worker_inherits_no_secret():
    secrets = (
        "HF_TOKEN",
        "API_KEY",
        "LLAMAYARD_ADMIN_KEY",
        "AWS_SECRET_ACCESS_KEY",
        "RAY_AUTH_TOKEN",
        "GALLERIES",
    )
    plain = {"CUDA_VISIBLE_DEVICES": "1", "TOKENIZERS_PARALLELISM": "false", "PATH": "/bin"}
    inherited = dict.fromkeys(secrets, "hush") | {"HTTPS_PROXY": "http://me:hush@proxy"} | plain
    environment = child_environment(inherited)
    assert "hush" not in str(environment)
    assert plain.items() <= environment.items()


def test_stacks_are_told_apart_from_the_log():
    handler = ["/lib/libffi.so.8(+0x6)[0x1]", "/lib/libpython3.so(+0x2)[0x2]", "/lib/libffi.so.8(+0x7)[0x3]"]
    fault = ["/lib/libggml-cpu.so(dot+0x9)[0x4]", "/lib/libffi.so.8(ffi_call+0x1)[0x5]"]
    python = ["Current thread 0x00007f (most recent call first):", '  File "engine.py", line 3 in step']
    heading = "Native stack of thread engine:"
    lines = [*map(str, range(99)), *python, heading, *handler, *fault, "last words"]

    sections = output.split("\n".join(lines))

    assert sections.python_stack.splitlines() == python
    assert sections.native_stack.splitlines() == [heading, *fault]
    assert sections.log_tail.splitlines() == [*map(str, range(40, 99)), "last words"]


def test_a_second_dump_of_the_python_stacks_replaces_the_first():
    cut = ["Thread 0x00007f (most recent call first):", '  File "context.py", line 9 in decode']
    whole = [*cut, '  File "engine.py", line 3 in step']
    handler = '  File "/app/backends/faults.py", line 31 in _on_fatal_signal'

    sections = output.split("\n".join(["last words", *cut, PYTHON_STACKS_AGAIN, handler, *whole]))

    assert (sections.python_stack.splitlines(), sections.log_tail) == (whole, "last words")
    assert output.split("\n".join([*cut, PYTHON_STACKS_AGAIN])).python_stack.splitlines() == cut
