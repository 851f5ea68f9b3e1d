"""The program that compiles grammars on trial. It is run by its path, and imports nothing of ours.

Each line of its input is a grammar, as a JSON string. It writes an empty line when it is ready for the next.
"""

import json
import resource
import signal
import sys

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper


class _Bytes:
    """A token for each byte, and then empty ones, since a grammar may name any id of the model."""

    eos_token_id = 256
    bos_token_id = None

    def __init__(self, size: int) -> None:
        self.tokens = [*(bytes([byte]) for byte in range(256)), *[b""] * max(1, size - 256)]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def main(vocabulary_size: int, row_items: int, timeout_s: float) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    tokenizer = LLTokenizer(TokenizerWrapper(_Bytes(vocabulary_size)), slices=[])
    limits = LLParserLimits(verbose_errors=False, max_items_in_row=row_items)
    print(flush=True)
    for line in sys.stdin:
        # The kernel ends the process when this much CPU time has gone, even if the worker has died.
        signal.setitimer(signal.ITIMER_PROF, timeout_s)
        matcher = LLMatcher(tokenizer, json.loads(line), log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
