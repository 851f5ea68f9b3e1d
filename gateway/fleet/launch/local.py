"""Starts workers as child processes of the gateway."""

import weakref

from backends.protocol import worker_pb2 as pb
from gateway import machine
from gateway.errors import YardError
from gateway.fleet.launch.folder import remove_abandoned
from gateway.fleet.launch.launcher import Launch, Process
from gateway.fleet.launch.process import ChildProcess


class LocalLauncher:
    local = True

    def __init__(self) -> None:
        self._processes: weakref.WeakSet[ChildProcess] = weakref.WeakSet()

    async def start(self) -> None:
        remove_abandoned()

    async def launch(self, launch: Launch) -> tuple[Process, pb.ModelSpec]:
        spec = launch.spec
        if launch.threads_are_default:
            # If each replica took every core, their busy-waiting threads would slow each other down.
            spec.threads = max(1, spec.threads // launch.replicas)
        try:
            process = ChildProcess(launch.entry, spec.name)
        except OSError as error:
            raise YardError(
                "model_load_failed",
                f"No worker could be started for {spec.name!r}: {error}",
                "Check that the temporary folder is writable, and the limits on processes and open files",
            ) from error
        self._processes.add(process)
        return process, spec

    def memory(self) -> machine.Memory:
        return machine.memory(worker_pids=[process.pid for process in self._processes])

    async def aclose(self) -> None:
        """Each worker is stopped by its owner."""
