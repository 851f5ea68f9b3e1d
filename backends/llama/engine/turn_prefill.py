"""Prefills the template's text between a reply and the user's next message, before that turn arrives.

That text can be half of the turn's new tokens. It is computed while the engine is idle, or as part of a large
batch, where tokens are cheap.
"""

from backends.errors import WorkerError
from backends.llama.cache.pool import Pool, Slot
from backends.llama.engine.sequence import Sequence
from backends.llama.tokens import Tokens, common_length, pack
from backends.prompt.prompter import Prompter
from backends.protocol import worker_pb2 as pb

MAX_TOKENS = 12
# A busy step includes these tokens only if they add at most this share to it.
MAX_SHARE = 1 / 16


def find_turn_separator(prompter: Prompter) -> Tokens:
    """Find the template's tokens between a reply and the next message, by comparing rendered chats."""

    def chat(reply: str, question: str) -> Tokens:
        turns = (("user", "Hello"), ("assistant", reply), ("user", question))
        messages = [pb.Message(role=role, parts=[pb.Part(text=text)]) for role, text in turns]
        return pack(prompter.tokenize(pb.Tokenize(chat=pb.Chat(messages=messages))).tokens)

    try:
        tokens, other_reply, other_question = chat("yes", "why"), chat("no", "why"), chat("yes", "how")
    except WorkerError:
        return pack()
    start = len(tokens) - common_length(tokens[::-1], other_reply[::-1])
    separator = tokens[start : common_length(tokens, other_question)]
    return separator if len(separator) < MAX_TOKENS else pack()


def next_turn_start(sequence: Sequence, slot: Slot) -> Tokens:
    """The tokens that the next turn is expected to add to a finished sequence's slot, if any are known."""
    job = sequence.job
    # Templates drop the reasoning from earlier turns, so such a chat does not go on from this state.
    if not job.turn_separator or job.receipt.reasoning_tokens:
        return pack()
    tokens = sequence.tokens[len(slot.tokens) :] + job.turn_separator
    return tokens if len(slot.tokens) + len(tokens) < job.context_size else pack()


def pending_slots(pool: Pool, max_tokens: int, reserved_cells: int = 0) -> list[Slot]:
    """The newest idle slots whose next turns fit in `max_tokens`. Nothing is evicted for them."""
    slots, left = [], min(max_tokens, pool.capacity - pool.used - reserved_cells)
    for slot in reversed(pool.idle):
        if 0 < len(slot.next_turn) <= left:
            slots.append(slot)
            left -= len(slot.next_turn)
    return slots
