"""A worker on another node, seen through its actor."""

import asyncio
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError

from gateway.fleet.launch.launcher import Exit, Inspection, Usage
from gateway.fleet.launch.ray.actor import Started
from gateway.fleet.launch.ray.threads import run_in_daemon_thread

T = TypeVar("T")
# A node that has fallen silent may take Ray a minute to give up on.
USAGE_TIMEOUT_S = 2.0
INSPECT_TIMEOUT_S = 10.0


class RemoteProcess:
    """Implements `Process`."""

    def __init__(self, actor: Any, started: Started) -> None:
        self.pid = started.pid
        self.node = started.node
        self.node_id = started.node_id
        self.secret = started.secret
        self.build_id = started.build_id
        self._actor = actor
        self._usage = Usage()
        self._measuring: asyncio.Task[Usage] | None = None
        self.ended: asyncio.Future[Exit] = asyncio.Future()
        self._watching = asyncio.create_task(self._watch())

    async def address(self) -> str | None:
        return await _answer(self._actor.address.remote(), "", None) or None

    async def wait(self) -> Exit:
        return await asyncio.shield(self.ended)

    async def stop(self, grace_s: float) -> None:
        if not self.ended.done():
            self._actor.stop.remote(grace_s)
        await self.wait()

    async def usage(self) -> Usage:
        self._usage = await _answer(self._actor.usage.remote(), self._usage, USAGE_TIMEOUT_S)
        return self._usage

    def resident_bytes(self) -> int:
        if not self.ended.done() and (self._measuring is None or self._measuring.done()):
            self._measuring = asyncio.create_task(self.usage())
        return self._usage.resident_bytes

    async def inspect(self) -> Inspection:
        unanswered = Inspection()
        inspection = await _answer(self._actor.inspect.remote(), unanswered, INSPECT_TIMEOUT_S)
        if inspection is unanswered:
            # The actor of a stuck worker still answers, so silence means that the node is lost.
            self._end(Exit(log=f"The node did not answer for {INSPECT_TIMEOUT_S:g} s.", node_lost=True))
        return inspection

    async def _watch(self) -> None:
        try:
            self._end(await self._actor.wait.remote())
        except (RayError, ConnectionError) as error:
            self._end(Exit(log=str(error), node_lost=True))

    def _end(self, exit: Exit) -> None:
        if not self.ended.done():
            self.ended.set_result(exit)
            # This gives its share of the node back to Ray.
            run_in_daemon_thread(lambda: ray.kill(self._actor))


async def _answer(call: Any, otherwise: T, timeout_s: float | None) -> T:
    try:
        answer: T = await asyncio.wait_for(call, timeout_s)
    except (RayError, ConnectionError, TimeoutError):
        return otherwise
    return answer
