"""Computes the template's text between a reply and the user's next words, before that turn arrives.

It can be half of the turn's new tokens. Idle time is used, or a large batch, where tokens are cheap.
"""

from backends.errors import WorkerError
from backends.llama.cache.pool import Pool, Slot
from backends.llama.engine.sequence import Sequence
from backends.llama.tokens import Tokens, common_length, pack
from backends.prompt.prompter import Prompter
from backends.protocol import worker_pb2 as pb

MAX_TOKENS = 12
# A step takes these tokens along only if they add at most this share to it.
MAX_SHARE = 1 / 16


def turn_bridge(prompter: Prompter) -> Tokens:
    """What stays the same between the last two messages of chats that differ in just those."""

    def chat(reply: str, question: str) -> Tokens:
        turns = (("user", "Hello"), ("assistant", reply), ("user", question))
        messages = [pb.Message(role=role, parts=[pb.Part(text=text)]) for role, text in turns]
        return pack(prompter.tokenize(pb.Tokenize(chat=pb.Chat(messages=messages))).tokens)

    try:
        tokens, other_reply, other_question = chat("yes", "why"), chat("no", "why"), chat("yes", "how")
    except WorkerError:
        return pack()
    start = len(tokens) - common_length(tokens[::-1], other_reply[::-1])
    bridge = tokens[start : common_length(tokens, other_question)]
    return bridge if len(bridge) < MAX_TOKENS else pack()


def next_turn_start(sequence: Sequence, slot: Slot) -> Tokens:
    """The tokens that the next turn is expected to add to a finished sequence's slot, if any are known."""
    job = sequence.job
    # Templates drop the reasoning from earlier turns, so such a chat does not go on from this state.
    if not job.bridge or job.receipt.reasoning_tokens:
        return pack()
    tokens = sequence.tokens[len(slot.tokens) :] + job.bridge
    return tokens if len(slot.tokens) + len(tokens) < job.context_size else pack()


def due(pool: Pool, max_tokens: int, reserved_cells: int = 0) -> list[Slot]:
    """The newest idle slots whose next turns fit in `max_tokens`. Nothing is evicted for them."""
    slots, left = [], min(max_tokens, pool.capacity - pool.used - reserved_cells)
    for slot in reversed(pool.idle):
        if 0 < len(slot.expected) <= left:
            slots.append(slot)
            left -= len(slot.expected)
    return slots
