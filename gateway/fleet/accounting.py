"""Charges requests for their tokens as they run: to the usage, their key's turns, and the history."""

from collections import Counter
from collections.abc import Callable, Mapping

from gateway.fleet.clock import Clock, Timer
from gateway.fleet.history import History
from gateway.fleet.request_state import RequestState
from gateway.fleet.scheduler import Scheduler

# A long request is charged as it goes, for its key's turns and quota, and in case the gateway is killed.
CHARGE_INTERVAL_S = 1.0


class Accounting:
    def __init__(self, scheduler: Scheduler, history: History, clock: Clock) -> None:
        # Told the name of a key and of a model, and the tokens that were used.
        self.on_usage: Callable[[str, str, Mapping[str, int]], object] = lambda key, model, tokens: None
        self._scheduler = scheduler
        self._history = history
        self._clock = clock
        self._open: dict[RequestState, Counter[str] | None] = {}
        self._timer: Timer | None = None

    def open(self, req_state: RequestState, used: Counter[str] | None) -> None:
        """`used` is kept up to date with the tokens that count as the request's usage."""
        self._open[req_state] = used
        self._charge_later()

    def close(self, req_state: RequestState) -> None:
        if req_state in self._open:
            self._charge(req_state)
            del self._open[req_state]

    def note_queue(self) -> None:
        self._history.note_queue(sum(len(queue.waiting) for queue in self._scheduler.queues.values()))

    def _charge_later(self) -> None:
        if self._timer is None and self._open:
            self._timer = self._clock.call_later(CHARGE_INTERVAL_S, self._charge_all)

    def _charge_all(self) -> None:
        self._timer = None
        for req_state in self._open:
            self._charge(req_state)
        self.note_queue()
        self._charge_later()

    def _charge(self, req_state: RequestState) -> None:
        if decoded := req_state.take_decoded():
            self._history.add_decode(*decoded)
        if not req_state.is_light and any((tokens := req_state.take_new_tokens()).values()):
            self.on_usage(req_state.caller.name, req_state.model.name, tokens)
            if (used := self._open[req_state]) is not None:
                used.update(tokens)
            # A cached token costs nothing, and would put a key with a long chat far behind.
            computed = tokens["prompt_tokens"] - tokens["cached_tokens"] + tokens["completion_tokens"]
            self._scheduler.queues[req_state.model.name].charge(req_state, computed)
