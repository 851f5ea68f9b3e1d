"""The plain data that passes between the scheduler and the model runner in one step."""

from dataclasses import dataclass, field

from backends.llama.cache.pool import Slot
from backends.llama.engine.adapters import Scales
from backends.llama.engine.sequence import Sequence
from backends.llama.tokens import Tokens


@dataclass(eq=False, slots=True)
class Chunk:
    """One sequence's share of a batch: a piece of its prompt, or the tokens that it has just generated."""

    sequence: Sequence
    slot: Slot
    tokens: Tokens
    # The sequence is past its prompt.
    decoding: bool
    # Every token needs logits, for the prompt's log probabilities.
    prompt_logprobs: bool
    # The sequence catches up in this step, so its next token is sampled.
    samples: bool
    # Tokens that speculative decoding proposes to follow `tokens`.
    draft: list[int] = field(default_factory=list)


@dataclass(slots=True)
class Batch:
    chunks: list[Chunk]
    # Chunks of pictures, which llama.cpp computes one at a time, apart from the text.
    images: list[Chunk]
    # The tokens in `chunks`, with their drafts, and the mean length of the sequences that they attend to.
    size: int
    depth: int
    # It is a long prefill step, which is given up if other work arrives.
    is_interruptible: bool
    # Idle slots that take the start of their chat's next turn along.
    next_turns: list[Slot] = field(default_factory=list)

    @property
    def lora(self) -> Scales:
        """All the chunks of a batch have the same adapters."""
        return (self.chunks or self.images)[0].sequence.job.lora


@dataclass(slots=True)
class Output:
    """What came of a batch. The sampled tokens are already in their sequences."""

    # The time that llama.cpp took for the text, or None if it computed none.
    decode_s: float | None = None
    was_interrupted: bool = False
    # For each chunk with a draft, how many of its tokens were accepted.
    accepted: dict[Chunk, int] = field(default_factory=dict)
    errors: dict[Chunk, Exception] = field(default_factory=dict)
