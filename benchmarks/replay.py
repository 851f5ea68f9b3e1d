"""How many prompt tokens each model computes for the traffic of coding agents.

It counts tokens, so a busy machine hardly changes the result. Give a dense model first: it is the yardstick.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.harness import Llamayard
from benchmarks.race.texts import prose

CONTEXT_SIZE, CACHE_SIZE = 32768, "32MiB"
_PATH_ARGUMENT = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": _PATH_ARGUMENT}} for name in ("read", "run")
]

Messages = tuple[dict[str, Any], ...]


class Session:
    """A chat with an agent, which records the messages of every request that the agent would send."""

    def __init__(self, random: Random, history: Messages) -> None:
        self._random = random
        self.history = history

    def _add(self, role: str, words: int, **fields: object) -> Messages:
        self.history += ({"role": role, "content": prose(self._random, words), **fields},)
        return self.history

    def task(self, tool_calls: int) -> list[Messages]:
        """The user asks, and the agent thinks and reads a file so many times before it answers."""
        requests = [self._add("user", 30)]
        for _ in range(tool_calls):
            name = f"call{self._random.randrange(10**4, 10**5)}"
            read = {"name": "read", "arguments": json.dumps({"path": f"{name}.py"})}
            calls = [{"id": name, "type": "function", "function": read}]
            thought = prose(self._random, 20)
            self.history += ({"role": "assistant", "reasoning_content": thought, "tool_calls": calls},)
            requests.append(self._add("tool", 60, tool_call_id=name))
        self._add("assistant", 30)
        return requests


def _instructions(random: Random, words: int) -> Messages:
    return ({"role": "system", "content": prose(random, words)},)


def sessions(random: Random) -> Iterator[Messages]:
    """Three short sessions share a long system prompt."""
    shared = _instructions(random, 2500)
    for _ in range(3):
        yield from Session(random, shared).task(2)


def long_loop(random: Random) -> Iterator[Messages]:
    """The user follows up twice, each time after 25 tool calls."""
    session = Session(random, _instructions(random, 2500))
    yield from session.task(25) + session.task(25) + session.task(1)


def team(random: Random) -> Iterator[Messages]:
    """Eight agents, each with its own system prompt, do two tasks and send their requests in rotation."""
    agents = [Session(random, _instructions(random, 1500)) for _ in range(8)]
    for requests in zip(*(agent.task(3) + agent.task(3) for agent in agents), strict=True):
        yield from requests


def edits(random: Random) -> Iterator[Messages]:
    """After six tasks, the user goes back and rewords the fifth, the third and the first."""
    session, before = Session(random, _instructions(random, 2500)), []
    for _ in range(6):
        before.append(session.history)
        yield from session.task(2)
    for history in before[4::-2]:
        yield from Session(random, history).task(0)


WORKLOADS: tuple[Callable[[Random], Iterator[Messages]], ...] = (sessions, long_loop, team, edits)


def computed_tokens(server: Llamayard, messages: Messages) -> int:
    request = {"model": "model", "messages": messages, "tools": TOOLS, "max_tokens": 1}
    usage = server.http.post("/v1/chat/completions", json=request).raise_for_status().json()["usage"]
    return int(usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"])


def replay(weights: Path, seed: int, config: dict[str, int]) -> list[int]:
    """Run the workloads in order on one new server, so that each finds the caches full of the last one's."""
    with Llamayard(PROMPT_CACHE_RAM=CACHE_SIZE, PROMPT_CACHE_DISK=CACHE_SIZE) as server:
        server.add_model("model", weights, context_size=CONTEXT_SIZE, **config)
        return [
            sum(computed_tokens(server, each) for each in workload(Random(f"{seed} {workload.__name__}")))
            for workload in WORKLOADS
        ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    parser.add_argument("gguf", nargs="+", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--parallel", type=int, help="by default, what the server chooses for each model")
    arguments = parser.parse_args()
    config = {"parallel": arguments.parallel} if arguments.parallel else {}
    print(f"{'':12}" + "".join(f"{workload.__name__:>16}" for workload in WORKLOADS))
    yardstick: list[int] = []
    for weights in arguments.gguf:
        counts = replay(weights, arguments.seed, config)
        yardstick = yardstick or counts
        cells = (f"{count:9,} ({count / least:.2f})" for count, least in zip(counts, yardstick, strict=True))
        print(f"{weights.stem:12}" + "".join(cells), flush=True)


if __name__ == "__main__":
    main()
