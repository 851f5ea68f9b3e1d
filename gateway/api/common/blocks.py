"""A reply as a list of content blocks, as Anthropic's Messages and OpenAI's Responses APIs present it."""

from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from backends.protocol import worker_pb2 as pb

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    index: int
    kind: Kind
    # A call's first delta, which has its id and name.
    call: pb.ToolCallDelta
    pieces: list[str] = field(default_factory=list)
    logprobs: list[pb.TokenLogprob] = field(default_factory=list)
    cut_short: bool = False

    @property
    def text(self) -> str:
        """The reasoning, the text, or a call's arguments."""
        return "".join(self.pieces)


@dataclass(frozen=True, slots=True)
class Step:
    action: Literal["open", "add", "close"]
    block: Block
    text: str = ""
    logprobs: Sequence[pb.TokenLogprob] = ()


class BlockReader:
    """Cuts one choice's deltas into blocks; one block is open at a time."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.last = pb.Delta()
        # Logprobs can arrive before their text, which is held back while it might be a stop string.
        self._logprobs: list[pb.TokenLogprob] = []

    async def steps(self, deltas: AsyncIterator[pb.Delta]) -> AsyncIterator[Step]:
        async for delta in deltas:
            self.last = delta
            for step in self._read(delta):
                yield step
        if self.blocks:
            self.blocks[-1].cut_short = self.last.finish_reason == "length"
            self.blocks[-1].logprobs += self._logprobs
            yield Step("close", self.blocks[-1])

    async def collect(self, deltas: AsyncIterator[pb.Delta]) -> list[Block]:
        async for _ in self.steps(deltas):
            pass
        return self.blocks

    def _read(self, delta: pb.Delta) -> Iterator[Step]:
        self._logprobs += delta.logprobs
        if delta.reasoning:
            yield from self._add("reasoning", delta.reasoning)
        if delta.text:
            yield from self._add("text", delta.text)
        for call in delta.tool_calls:
            yield from self._add("call", call.arguments, call)

    def _add(self, kind: Kind, text: str, call: pb.ToolCallDelta | None = None) -> Iterator[Step]:
        block = self.blocks[-1] if self.blocks else None
        if block is None or block.kind != kind or (call is not None and call.index != block.call.index):
            if block is not None:
                yield Step("close", block)
            block = Block(len(self.blocks), kind, call or pb.ToolCallDelta())
            self.blocks.append(block)
            yield Step("open", block)
        if text:
            logprobs, self._logprobs = self._logprobs, []
            block.pieces.append(text)
            block.logprobs += logprobs
            yield Step("add", block, text, logprobs)
