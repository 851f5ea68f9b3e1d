"""Prefix-aware routing among replicas. The gateway has no tokenizer, so it compares blocks of text."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from backends.protocol import worker_pb2 as pb

BLOCK_CHARS = 128
BLOCK_TOKENS = 32
MAX_BLOCKS = 1024
REMEMBERED_BLOCKS = 16384
# Prefilling one block again costs about as much as sharing the batch with this many more requests.
REQUESTS_PER_BLOCK = 0.5
MAX_EXTRA_REQUESTS = 4


@dataclass(frozen=True, slots=True)
class Candidate:
    matched_blocks: int
    active: int
    last_used_at: float


class PrefixIndex:
    """The block hashes of the prompts recently sent to one worker."""

    def __init__(self) -> None:
        self._seen: OrderedDict[int, None] = OrderedDict()

    def add(self, block_hashes: Sequence[int]) -> None:
        # Adding in reverse makes the last blocks of a prefix the first to be evicted.
        for block_hash in reversed(block_hashes):
            self._seen[block_hash] = None
            self._seen.move_to_end(block_hash)
        while len(self._seen) > REMEMBERED_BLOCKS:
            self._seen.popitem(last=False)

    def match(self, block_hashes: Sequence[int]) -> int:
        return next(
            (index for index, block_hash in enumerate(block_hashes) if block_hash not in self._seen),
            len(block_hashes),
        )


def hash_blocks(request: pb.Request) -> list[int]:
    """One hash for each block of the prompt, which also covers every block before it."""
    block_hashes, block_hash = [], hash(request.cache_scope)
    for block in islice(_blocks(request.generate), MAX_BLOCKS):
        block_hash = hash((block_hash, block))
        block_hashes.append(block_hash)
    return block_hashes


def choose(candidates: Sequence[Candidate]) -> int:
    """The index of the replica with the longest prefix, unless it is much busier than another."""
    least_busy = min(candidates, key=lambda each: (each.active, -each.matched_blocks, each.last_used_at))

    def worth_it(each: Candidate) -> bool:
        gain = each.matched_blocks - least_busy.matched_blocks
        return each.active - least_busy.active <= min(MAX_EXTRA_REQUESTS, 1 + gain * REQUESTS_PER_BLOCK)

    best = min(
        filter(worth_it, candidates), key=lambda each: (-each.matched_blocks, each.active, each.last_used_at)
    )
    return candidates.index(best)


def _blocks(job: pb.Generate) -> Iterator[object]:
    yield from _split(job.completion.prompt.text)
    tokens = job.completion.prompt.tokens
    yield from (tuple(tokens[at : at + BLOCK_TOKENS]) for at in range(0, len(tokens), BLOCK_TOKENS))
    for tool in job.chat.tools:
        yield from _split(tool.name + tool.description + tool.parameters_json)
    for message in job.chat.messages:
        for part in message.parts:
            yield from [part.image] if part.image else _split(message.role + part.text)


def _split(text: str) -> Iterator[str]:
    return (text[at : at + BLOCK_CHARS] for at in range(0, len(text), BLOCK_CHARS))
