"""One request on its way through the server."""

import asyncio

from backends.call import Call
from backends.external.http.upstream import Upstream
from backends.protocol import worker_pb2 as pb


class ProxyCall:
    """Only the backend's event loop may use it."""

    def __init__(self, upstream: Upstream, call: Call) -> None:
        self.upstream, self.client, self.call = upstream, upstream.client, call
        # Request fields that the server cannot take.
        self.ignored: list[str] = []
        # Set when the call is cancelled, or its reader has caught up.
        self.changed = asyncio.Event()
        self.is_accepted = False

    def accept(self, prompt_tokens: int) -> None:
        """Call it only once the server has begun to answer, so that a refusal still gets an HTTP status."""
        if not self.is_accepted:
            self.is_accepted = True
            accepted = pb.Accepted(
                prompt_tokens=prompt_tokens, ignored=self.ignored, context_size=self.upstream.context_size
            )
            self.call.send(pb.Event(accepted=accepted))

    async def send(self, event: pb.Event) -> None:
        """Waits while the client is not reading. The gateway cancels one that never reads."""
        self.call.send(event)
        while self.call.congested:
            self.changed.clear()
            await self.changed.wait()
