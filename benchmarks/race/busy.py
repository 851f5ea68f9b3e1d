"""The workload beside a busy process, such as an agent's compiler."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from random import Random

from benchmarks.race import texts
from benchmarks.race.entrants import Entrant, OtherInstall, Ours

# It ends with the benchmark, however that ends.
_SPIN = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: sum(range(10**5))"


@contextmanager
def busy_process() -> Iterator[None]:
    """Linux shares the cores among sessions first, so it gets its own, as one in another terminal has."""
    command = (sys.executable, "-c", _SPIN)
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdout
        process.stdout.readline()
        try:
            yield
        finally:
            process.kill()


def busy(entrant: Entrant, random: Random) -> float:
    """One stream beside a busy process, per token"""
    with busy_process():
        if isinstance(entrant, Ours) and not isinstance(entrant, OtherInstall):
            reply = entrant.client.ask(texts.story_request(random), 128)
            return reply.total_ms / reply.tokens
        # A peer can take seconds for each token. It writes only a few, and its prompt is not counted.
        return entrant.client.ask(texts.story_request(random), 6).ms_per_later_token
