"""One request on its way through the external backend."""

from collections.abc import Callable, Iterator
from typing import Any

import grpc

from backends.call import Call
from backends.external.link import Link
from backends.protocol import worker_pb2 as pb


class Cancelled(Exception):
    """The client has gone."""


class ProxyCall:
    """Makes calls that end when the request is cancelled. The stall watchdog is their deadline."""

    def __init__(self, link: Link, call: Call, beat: Callable[[], object]) -> None:
        self.link, self.call, self.spec = link, call, link.spec
        # Request fields that the wire cannot carry.
        self.ignored: list[str] = []
        self.tool_format = ""
        self.waits_for_server = True
        self._beat = beat
        self._accepted = False
        self._pending: grpc.Future[Any] | None = None
        call.on_change = self._pass_on_cancel

    def ask(self, method: Any, request: object) -> Any:
        self._begin(pending := method.future(request))
        try:
            answer = pending.result()
        except grpc.FutureCancelledError:
            raise Cancelled from None
        self._beat()
        return answer

    def listen(self, method: Any, request: object) -> Iterator[Any]:
        self._begin(replies := method(request))
        try:
            for reply in replies:
                self._beat()
                yield reply
        finally:
            replies.cancel()

    def send(self, event: pb.Event) -> None:
        """Acceptance waits for the first result, so that the server's refusal still gets an HTTP status."""
        if not self._accepted:
            self._accepted = True
            self.call.send(pb.Event(accepted=pb.Accepted(ignored=self.ignored, tool_format=self.tool_format)))
        self.call.send(event)
        self.waits_for_server = False
        self.call.wait_for_reader()
        self.waits_for_server = True

    def _begin(self, pending: "grpc.Future[Any]") -> None:
        self._pending = pending
        if self.call.cancelled:
            pending.cancel()
            raise Cancelled

    def _pass_on_cancel(self) -> None:
        if self.call.cancelled and self._pending:
            self._pending.cancel()
