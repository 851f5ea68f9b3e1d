"""What the engine counts."""

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    """The names are public: `/admin/workers` shows them."""

    computed_tokens: int = 0
    drafted_tokens: int = 0
    accepted_draft_tokens: int = 0
    # Tokens of chats' next turns that were prefilled before those turns arrived.
    ahead_tokens: int = 0
    # Preemptions.
    parked: int = 0
    # Long prefill steps that were given up for other work.
    interrupted: int = 0
    # Seconds in llama.cpp, in admission and planning, and in whole steps.
    decode_s: float = 0.0
    schedule_s: float = 0.0
    step_s: float = 0.0
