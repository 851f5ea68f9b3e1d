"""When a request reached each phase, by the gateway's clock."""

from dataclasses import dataclass

from backends.protocol import worker_pb2 as pb


@dataclass
class Timeline:
    created_at: float
    assigned_at: float | None = None
    first_result_at: float | None = None
    # Of the loads that gave it a worker.
    _load_s: float = 0.0
    # Its time behind a load, for a request that never gets a worker.
    _behind_load_s: float = 0.0
    _behind_load_since: float | None = None

    def on_waiting(self, now: float, for_load: bool) -> None:
        self._behind_load_s = self._waited_for_load_s(now)
        self._behind_load_since = now if for_load else None

    def on_assigned(self, now: float, started_at: float, loaded_at: float | None) -> None:
        """The last two times are the worker's."""
        self.assigned_at = now
        self._load_s += max(0, (loaded_at or 0) - max(started_at, self.created_at))

    def times(self, now: float, finished: pb.Finished) -> dict[str, float]:
        """The times of a receipt."""
        if self.assigned_at is None:
            waited_s, load_s = now - self.created_at, self._waited_for_load_s(now)
        else:
            waited_s, load_s = self.assigned_at - self.created_at, self._load_s
        return {
            "queue_ms": to_ms(waited_s - load_s + finished.queue_ms / 1000),
            "load_ms": to_ms(load_s),
            "prefill_ms": round(finished.prefill_ms, 2),
            "decode_ms": round(finished.decode_ms, 2),
        }

    def times_until(self, now: float, phase: str) -> dict[str, float]:
        """As `times`, for a generation that ended in `phase` without its worker's figures."""
        times = self.times(now, pb.Finished())
        if self.assigned_at is None:
            return times
        before_result_ms = to_ms((self.first_result_at or now) - self.assigned_at)
        if phase == "queued":
            times["queue_ms"] = round(times["queue_ms"] + before_result_ms, 2)
        else:
            times["prefill_ms"] = before_result_ms
        if self.first_result_at is not None:
            times["decode_ms"] = to_ms(now - self.first_result_at)
        return times

    def _waited_for_load_s(self, now: float) -> float:
        return self._behind_load_s + (0 if self._behind_load_since is None else now - self._behind_load_since)


def to_ms(seconds: float) -> float:
    return round(seconds * 1000, 2)
