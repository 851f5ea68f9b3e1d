"""What is timed. Each workload gives milliseconds, and its docstring says of what."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from random import Random
from statistics import fmean
from typing import Final

import jsonschema

from benchmarks.chat import said
from benchmarks.race import texts
from benchmarks.race.entrants import Entrant

Workload = Callable[[Entrant, Random], float]


def decode(entrant: Entrant, random: Random) -> float:
    """One stream of 128 new tokens, per token"""
    reply = entrant.client.ask(texts.story_request(random), 128)
    return reply.total_ms / reply.tokens


def prefill(entrant: Entrant, random: Random) -> float:
    """A new 700-word prompt"""
    return entrant.client.ask([said("user", texts.prose(random, 700))], 1).total_ms


def _streams(entrant: Entrant, random: Random, count: int) -> float:
    wall_ms, tokens = entrant.client.ask_at_once([texts.story_request(random) for _ in range(count)], 48)
    return wall_ms / tokens


def crowd(entrant: Entrant, random: Random) -> float:
    """8 streams at once, per token"""
    return _streams(entrant, random, 8)


def throng(entrant: Entrant, random: Random) -> float:
    """64 streams at once, per token"""
    return _streams(entrant, random, 64)


def agents(entrant: Entrant, random: Random) -> float:
    """10 chats that take turns, first token of the second turn"""
    chats = []
    for _ in range(10):
        opening = said("user", f"{texts.prose(random, 200)}\nGive the gist.")
        answer = said("assistant", entrant.client.ask([opening], 8).text)
        chats.append([opening, answer, said("user", "Go on.")])
    return fmean(entrant.client.ask(chat, 4).first_token_ms for chat in chats)


def rewrite(entrant: Entrant, random: Random) -> float:
    """A code edit, per token"""
    return entrant.client.ask(texts.rename_request(random), 72, temperature=0).ms_per_later_token


def extract(entrant: Entrant, random: Random) -> float:
    """One object of a six-field JSON schema"""
    schema = {"name": "review", "strict": True, "schema": texts.REVIEW_SCHEMA}
    shape = {"type": "json_schema", "json_schema": schema}
    reply = entrant.client.ask(texts.review_request(random), 400, response_format=shape)
    jsonschema.validate(json.loads(reply.text), texts.REVIEW_SCHEMA)
    return reply.total_ms


def fanout(entrant: Entrant, random: Random) -> float:
    """8 questions at once about one new 600-word text"""
    page = said("system", texts.prose(random, 600))
    chats = [[page, said("user", f"Does this mention {theme}?")] for theme in texts.THEMES]
    return entrant.client.ask_at_once(chats, 8)[0]


def interrupt(entrant: Entrant, random: Random) -> float:
    """First token of a short question, 0.3 s behind a 1,200-word prompt"""
    page, question = [said("user", texts.prose(random, 1200))], texts.story_request(random)
    with ThreadPoolExecutor(1) as background:
        reading = background.submit(entrant.client.ask, page, 1)
        time.sleep(0.3)
        first_token_ms = entrant.client.ask(question, 4).first_token_ms
        reading.result()
    return first_token_ms


def _comeback(entrant: Entrant, random: Random, leave: Callable[[], None], back: Callable[[], None]) -> float:
    chat = [said("user", texts.prose(random, 1250))]
    entrant.client.ask(chat, 1)
    leave()
    started = time.perf_counter()
    back()
    return 1000 * (time.perf_counter() - started) + entrant.client.ask(chat, 1).first_token_ms


def swap(entrant: Entrant, random: Random) -> float:
    """First token of a prompt of about 2,000 tokens, seen before an unload; load included"""
    return _comeback(entrant, random, entrant.unload, entrant.reload)


def restart(entrant: Entrant, random: Random) -> float:
    """The same after a restart, with the start included"""
    return _comeback(entrant, random, entrant.server.stop, entrant.server.start)


WORKLOADS: Final[dict[str, Workload]] = {
    workload.__name__: workload
    for workload in (
        *(decode, prefill, crowd, throng, agents, rewrite, extract, fanout, interrupt, swap, restart),
    )
}
