"""A model's perplexity with our attention kernel and with ggml's, on the Python language reference."""

import argparse
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from backends.llama.native.context import Context
from backends.llama.native.vocabulary import LlamaVocabulary
from benchmarks.attention.model import BATCH, KERNELS, add_arguments, open_context, use

TOPICS = ("execmodel", "naming", "objects", "exceptions", "calls", "types")


def score(context: Context, tokens: list[int], singly: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """The log-probability of each token after the first, and the model's own choice there.

    The last `singly` tokens are decoded one at a time, which takes another path than a prompt does.
    """
    context.truncate(0)
    logprobs, choices, end = [], [], len(tokens) - 1
    starts = [*range(0, end - singly, BATCH), *range(end - singly, end)]
    for start, stop in zip(starts, [*starts[1:], end], strict=True):
        first = context.add(0, tokens[start:stop], start, stop - start)
        context.decode()
        for row, token in enumerate(tokens[start + 1 : stop + 1], first):
            logits = context.logits(row)
            choices.append(best := int(logits.argmax()))
            logprobs.append(logits[token] - logits[best] - np.log(np.exp(logits - logits[best]).sum()))
    return np.array(logprobs, np.float64), np.array(choices, np.int64)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention.perplexity", description=__doc__)
    add_arguments(parser)
    parser.add_argument("--tokens", type=int, default=2048)
    arguments = parser.parse_args()
    context = open_context(arguments, arguments.tokens)
    text = "\n".join(topics[name] for name in TOPICS)
    tokens = LlamaVocabulary(context.model).tokenize(text, parse_special=False)[: arguments.tokens]
    results = []
    for kernel in KERNELS:
        use(kernel)
        results.append(score(context, tokens, singly=len(tokens) // 16))
        print(f"{kernel}: perplexity {np.exp(-results[-1][0].mean()):.3f} over {len(tokens)} tokens")
    (ours, our_choices), (theirs, their_choices) = results
    gaps = theirs - ours
    print(
        f"ours over ggml's: {np.exp(gaps.mean()):.4f} ± {gaps.std() / len(gaps) ** 0.5:.4f} (standard error)"
    )
    print(f"the same most likely token: {np.mean(our_choices == their_choices):.1%}")


if __name__ == "__main__":
    main()
