"""The back-off between restarts of a model whose workers keep failing."""

from dataclasses import dataclass

FIRST_DELAY_S = 0.25
# This many failures in a row are a crash loop. A failed load is likely to repeat, so it gets fewer tries.
LOOP_CRASHES = 5
LOOP_FAILED_LOADS = 3


@dataclass(frozen=True)
class Backoff:
    """The failures since the model last finished a request."""

    failures: int = 0
    failed_loads: int = 0
    last_at: float = 0

    @property
    def is_crash_loop(self) -> bool:
        return self.failures >= LOOP_CRASHES or self.failed_loads >= LOOP_FAILED_LOADS

    def after_failure(self, now: float, loading: bool, cooldown_s: float) -> "Backoff":
        # A try soon after a cool-down still belongs to the loop; a failure much later does not.
        earlier = self if now - self.last_at < 2 * cooldown_s else Backoff()
        return Backoff(earlier.failures + 1, earlier.failed_loads + 1 if loading else 0, now)

    def next_start_at(self, cooldown_s: float) -> float:
        if not self.failures:
            return 0
        if self.is_crash_loop:
            return self.last_at + cooldown_s
        return self.last_at + min(cooldown_s, FIRST_DELAY_S * ((1 << self.failures - 1) - 1))
