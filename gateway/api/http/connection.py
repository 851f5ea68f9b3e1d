"""An HTTP connection with a deadline on the time between requests."""

import asyncio
from typing import ClassVar

from uvicorn.protocols.http.h11_impl import H11Protocol

from gateway.api.http.endpoint_app import CONNECTION

# Closing TLS waits for the client's answer, and a client does not read from an idle connection.
TLS_CLOSE_S = 1.0


class Connection(H11Protocol):
    """h11, unlike httptools, bounds the headers and keeps the body of Java's `Upgrade: h2c` requests."""

    # Without it, a client that sends its headers slowly or stops reading would hold its socket for ever.
    timeout_s: ClassVar[float] = 60
    _timer: asyncio.TimerHandle | None = None
    _is_stopping = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {CONNECTION: self}
        self._start_timer()

    @property
    def can_receive(self) -> bool:
        return self.cycle.message_event.is_set()

    @property
    def can_send(self) -> bool:
        return not self.flow.write_paused

    def abort(self) -> None:
        self.transport.abort()

    def on_response_complete(self) -> None:
        self._start_timer()
        super().on_response_complete()
        self._limit_tls_close()

    def shutdown(self) -> None:
        super().shutdown()
        self._is_stopping = True
        self._limit_tls_close()

    def _limit_tls_close(self) -> None:
        if self._is_stopping and self.scheme == "https" and self.transport.is_closing():
            self.loop.call_later(TLS_CLOSE_S, self.transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        # It refers to this object, which would otherwise wait for the garbage collector.
        self.app_state = {}
        super().connection_lost(exc)

    def _start_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(
            self.timeout_s, self._expire, self.transport.get_write_buffer_size()
        )

    def _expire(self, unsent_before: int) -> None:
        if self.cycle and not self.cycle.response_complete:
            return
        if self.transport.get_write_buffer_size() < unsent_before:
            self._start_timer()
        else:
            self.transport.abort()
