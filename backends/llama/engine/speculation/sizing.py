"""Decides how many draft tokens are worth verifying in a step."""

from collections.abc import Callable, Sequence

# Drafting must be expected to beat plain decoding by this factor, since its figures are estimates.
MARGIN = 1.08


def draft_lengths(
    candidates: Sequence[Sequence[float]], spare: int, seconds: Callable[[int], float]
) -> tuple[list[int], float]:
    """Return the length of each sequence's draft, and the expected tokens per second.

    `candidates` has, for each sequence, the probability that its draft is accepted up to each token.
    `seconds` gives the time of the step from the number of draft tokens in it.
    """
    ranked = sorted(
        ((probability, index) for index, candidate in enumerate(candidates) for probability in candidate),
        key=lambda pair: -pair[0],
    )[:spare]
    expected = float(len(candidates))
    best_count, best_rate = 0, MARGIN * expected / seconds(0)
    for count, (probability, _) in enumerate(ranked, 1):
        expected += probability
        if (rate := expected / seconds(count)) > best_rate:
            best_count, best_rate = count, rate
    lengths = [0] * len(candidates)
    for _, index in ranked[:best_count]:
        lengths[index] += 1
    return lengths, best_rate


def equal_draft_lengths(
    candidates: Sequence[Sequence[float]], spare: int, seconds: Callable[[int], float]
) -> tuple[list[int], float]:
    """As `draft_lengths`, where all the drafts must have one length."""
    count = len(candidates)
    means = [sum(column) / count for column in zip(*candidates, strict=False)]
    (length,), rate = draft_lengths([means], spare // count, lambda drafted: seconds(drafted * count))
    return [length] * count, rate * count
