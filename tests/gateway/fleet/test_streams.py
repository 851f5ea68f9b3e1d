"""The gateway's streams against a worker's service, over a real socket. The test plays the backend."""

import asyncio
import tempfile
from dataclasses import dataclass

import grpc
import pytest

from backends.markers import CHANNEL_OPTIONS, RECEIVED
from backends.protocol import worker_pb2 as pb
from backends.protocol import worker_pb2_grpc as rpc
from backends.service import Service
from gateway.fleet.streams import StreamPool

ACCEPTED, FINISHED = pb.Event(accepted={}), pb.Event(finished={})
ERROR = pb.Event(error={"code": "invalid_request"})


class Link:
    def __init__(self, stub, server, service):
        self.stub, self.server, self.service = stub, server, service
        self.opened, self.submitted = [], asyncio.Queue()
        self.pool = StreamPool(self._open)
        service.backend, service._abilities = self, []

    def _open(self):
        self.opened.append(self.stub.RunMany())
        return self.opened[-1]

    def submit(self, call):
        self.submitted.put_nowait(call)

    async def start(self):
        sent = self.pool.send(pb.Request(speak={}))
        first = asyncio.create_task(sent.read())
        return Request(sent, first, await self.submitted.get())

    async def exchange(self, *events):
        request = await self.start()
        for event in events:
            request.call.send(event)
        return request.sent, await request.rest()


@dataclass
class Request:
    """`sent` is the gateway's end, and `call` is the backend's."""

    sent: object
    first: asyncio.Task
    call: object

    async def rest(self):
        events = [await self.first]
        while (event := await self.sent.read()) is not None:
            events.append(event)
        return events


def run(scenario):
    async def main():
        # A socket's path must be short.
        with tempfile.TemporaryDirectory() as folder:
            service, server = Service(""), grpc.aio.server(options=CHANNEL_OPTIONS)
            rpc.add_WorkerServicer_to_server(service, server)
            server.add_insecure_port(address := f"unix:{folder}/socket")
            await server.start()
            try:
                async with grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) as channel:
                    await asyncio.wait_for(scenario(Link(rpc.WorkerStub(channel), server, service)), 60)
            finally:
                await server.stop(None)

    asyncio.run(main())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


@pytest.mark.parametrize("last", [FINISHED, ERROR], ids=["finished", "error"])
def test_a_stream_is_used_again_and_nothing_of_one_request_reaches_the_next(last):
    async def scenario(link):
        earlier, events = await link.exchange(ACCEPTED, last, pb.Event(audio=b"late"))
        assert events == [ACCEPTED, last]
        request = await link.start()
        earlier.cancel()
        request.call.send(FINISHED)
        assert await request.rest() == [FINISHED]
        assert len(link.opened) == 1

    run(scenario)


def test_a_cancel_reaches_only_its_own_request():
    async def scenario(link):
        cancelled, other = await link.start(), await link.start()
        cancelled.sent.cancel()
        assert await cancelled.rest() == [None]
        await until(lambda: cancelled.call.cancelled)
        assert not other.call.cancelled
        other.call.send(FINISHED)
        assert await other.rest() == [FINISHED]

    run(scenario)


@pytest.mark.parametrize("is_reused", [False, True])
def test_a_cancel_at_any_turn_of_the_loop_ends_the_read(is_reused):
    async def scenario(link):
        for turns in range(12):
            if is_reused:
                link.submit = lambda call: call.request.HasField("speak") and link.submitted.put_nowait(call)
                await link.exchange(FINISHED)
            sent = link.pool.send(pb.Request(draw={}))
            reading = asyncio.create_task(sent.read())
            for _ in range(turns):
                await asyncio.sleep(0)
            sent.cancel()
            assert await reading is None

    run(scenario)


def test_a_reader_that_stops_holds_up_its_own_backend_and_no_other():
    async def scenario(link):
        slow, piece, count = await link.start(), pb.Event(audio=bytes(100_000)), 0
        # The transport holds a few pieces, and then the backend is told to wait.
        while count < 20 or not slow.call.congested:
            if not slow.call.congested:
                slow.call.send(piece)
            count += 1
            assert (await link.exchange(FINISHED))[1] == [FINISHED]
            assert count < 100
        slow.call.send(FINISHED)
        *pieces, last = await slow.rest()
        assert 1 < len(pieces) < 10 and last == FINISHED

    run(scenario)


def test_only_a_request_that_reached_the_backend_counts_as_received():
    async def scenario(link):
        seen = await link.start()
        await link.exchange(FINISHED)
        link.service.is_stopping = True
        unseen = link.pool.send(pb.Request(speak={}))
        assert await unseen.read() is None and not unseen.received and link.submitted.empty()
        await link.server.stop(None)
        assert await seen.rest() == [None] and seen.sent.received
        too_late = link.pool.send(pb.Request(speak={}))
        assert await too_late.read() is None and not too_late.received

    run(scenario)


def test_a_closed_pool_leaves_no_stream_open():
    async def scenario(link):
        running = await link.start()
        await link.exchange(FINISHED)
        link.pool.close()
        running.call.send(FINISHED)
        assert await running.rest() == [FINISHED]
        assert [stream.done() for stream in link.opened] == [True, True]

    run(scenario)


def test_run_still_serves_one_request_an_event_at_a_time():
    async def scenario(link):
        stream = link.stub.Run(pb.Request(speak={}))
        call = await link.submitted.get()
        assert (await stream.initial_metadata())[RECEIVED] == "1"
        call.send(ACCEPTED)
        call.send(FINISHED)
        assert [event async for event in stream] == [ACCEPTED, FINISHED]

    run(scenario)
