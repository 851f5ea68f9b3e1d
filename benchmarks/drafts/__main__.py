"""Counts decoding steps over recorded agent sessions, with and without the index of earlier replies.

No model runs. The worker's drafter guesses the recorded replies, in a real tokenizer's tokens, so the counts
are those of a greedy model that wrote these replies. Fresh text follows, while the index is full of them.
"""

import argparse
from pathlib import Path

from backends.llama.engine.speculation.reply_index import ReplyIndex
from benchmarks.drafts.recordings import aider_sessions, fresh_text
from benchmarks.drafts.steps import Replayer, Totals
from benchmarks.harness import pulled
from benchmarks.tokenizer import tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drafts", description=__doc__)
    parser.add_argument(
        "history", type=Path, help="an .aider.chat.history.md, which Aider writes as it works"
    )
    parser.add_argument("--gguf", type=Path, help="the tokenizer's weights; by default smollm2")
    arguments = parser.parse_args()
    try:
        history = arguments.history.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        parser.error(str(error))
    if not (recorded := list(aider_sessions(history))):
        parser.error(f"{arguments.history} has no replies in the format of Aider's chat history")
    encode = tokenizer(arguments.gguf or pulled("smollm2") / "smollm2.gguf").encode
    replayers = {"off": Replayer(None), "on": Replayer(ReplyIndex())}
    print("| Text | Index | Replies | Tokens | Drafted | Accepted | Steps | Time | Drafter, µs/token |")
    print("|---|---" + "|---:" * 7 + "|")
    for name, exchanges in (("Agent sessions", recorded), ("Fresh text", list(fresh_text()))):
        results = {state: Totals() for state in replayers}
        for exchange in exchanges:
            prompt, reply = encode(exchange.prompt), encode(exchange.reply)
            for state, replayer in replayers.items():
                replayer.replay(prompt, reply, results[state])
        for state, totals in results.items():
            counts = (len(exchanges), totals.tokens, totals.drafted, totals.accepted, totals.steps)
            costs = f"{totals.cost / totals.tokens:.3f} | {1e6 * totals.drafter_s / totals.tokens:.0f}"
            print(f"| {name} | {state} | {' | '.join(f'{n:,}' for n in counts)} | {costs} |", flush=True)
    print("\nTime is a share of that without speculation, estimated from the sizes of the steps.")


main()
