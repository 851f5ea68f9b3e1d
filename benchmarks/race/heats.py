"""The race's table. A heat is one measurement on one setup of the servers, and gives one row or several."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Final

from benchmarks import embeddings
from benchmarks.chat import Message, said
from benchmarks.race import texts
from benchmarks.race.busy import busy
from benchmarks.race.entrants import EMBEDDINGS, USUAL, Entrant, Setup
from benchmarks.race.workloads import WORKLOADS, Workload
from benchmarks.tokenizer import tokenizer

LONG_TOKENS, LONGER_TOKENS, STREAM_TOKENS, REPLY_TOKENS = 4500, 8000, 2000, 64
# These measure attention, which drafts would hide.
LONG: Final = Setup(context=8192, pool=8192, speculation=False)
DEEP: Final = Setup(pool=18432, speculation=False)


@dataclass(frozen=True)
class Heat:
    # Each row's name, and what its milliseconds are for. `run` gives a figure for each.
    rows: Mapping[str, str]
    run: Callable[[Entrant, Random], Sequence[float]]
    setup: Setup = USUAL

    @property
    def name(self) -> str:
        return next(iter(self.rows))


def _single(workload: Workload, setup: Setup = USUAL) -> Heat:
    return Heat({workload.__name__: workload.__doc__ or ""}, lambda *given: [workload(*given)], setup)


def _long_chat(entrant: Entrant, random: Random, tokens: int) -> list[Message]:
    page = tokenizer(entrant.weights).cut(texts.prose(random, tokens), tokens)
    return [said("user", f"{page}\nExplain all this at length.")]


def _prompt_and_reply(entrant: Entrant, random: Random, tokens: int) -> tuple[float, float]:
    reply = entrant.client.ask(_long_chat(entrant, random, tokens), REPLY_TOKENS, ignore_eos=True)
    return reply.first_token_ms, reply.ms_per_later_token


def deep_crowd(entrant: Entrant, random: Random) -> float:
    """8 streams, each 2,000 cached tokens deep, per token, speculation off"""
    chats = [_long_chat(entrant, random, STREAM_TOKENS) for _ in range(8)]
    entrant.client.ask_at_once(chats, 1)
    wall_ms, replies = entrant.client.replies_at_once(chats, REPLY_TOKENS, ignore_eos=True)
    if any(reply.usage["prompt_tokens_details"]["cached_tokens"] < STREAM_TOKENS for reply in replies):
        raise RuntimeError(
            f"{entrant.server.command[0]} lost a cached prompt, so its time is not for decoding"
        )
    return wall_ms / sum(reply.tokens for reply in replies)


def _repeat(entrant: Entrant, random: Random) -> tuple[float, float]:
    chat = texts.story_request(random)
    _, again = (entrant.client.ask(chat, REPLY_TOKENS, temperature=0) for _ in range(2))
    return again.ms_per_later_token, again.accepted_draft_tokens


def embed(entrant: Entrant, random: Random) -> float:
    """Embedding one short text at a time with `minilm`, per text"""
    return embeddings.milliseconds(entrant.server, random, 1, 1) / embeddings.TEXTS


HEATS: Final = (
    *map(_single, WORKLOADS.values()),
    _single(busy),
    Heat(
        {
            "repeat": "A reply of 64 tokens that was given before, per token",
            "repeat_drafted": "Not a time: how many of those 64 tokens came from drafts",
        },
        _repeat,
    ),
    Heat(
        {"prefill_4k": "A new 4,500-token prompt", "decode_4k": "Per token after it, speculation off"},
        lambda entrant, random: _prompt_and_reply(entrant, random, LONG_TOKENS),
        LONG,
    ),
    Heat(
        {"prefill_8k": "A new 8,000-token prompt", "decode_8k": "Per token after it, speculation off"},
        lambda entrant, random: _prompt_and_reply(entrant, random, LONGER_TOKENS),
        LONG,
    ),
    _single(deep_crowd, DEEP),
    _single(embed, EMBEDDINGS),
)
ROWS: Final = tuple(row for heat in HEATS for row in heat.rows)
# These rows have no ratio.
COUNTS: Final = ("repeat_drafted",)
# These are meant for a model of 1B parameters or more, so they run only by name or with --gguf.
FOR_LARGE_MODELS: Final = ("prefill_8k", "decode_8k")
