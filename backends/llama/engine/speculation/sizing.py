"""How many guessed tokens are worth checking in a step. Pure."""

from collections.abc import Callable, Sequence

# Guessing must promise this much more than plain decoding, since its figures are estimates.
MARGIN = 1.08


def draft_lengths(
    offers: Sequence[Sequence[float]], room: int, seconds: Callable[[int], float]
) -> tuple[list[int], float]:
    """The length to take of each offer, and the tokens a second that this promises.

    An offer is one stream's falling chances that its draft is right up to each token.
    `seconds` gives the time of the step with so many drafted tokens in it.
    """
    ranked = sorted(
        ((chance, index) for index, offer in enumerate(offers) for chance in offer), key=lambda pair: -pair[0]
    )[:room]
    expected = float(len(offers))
    best_count, best_rate = 0, MARGIN * expected / seconds(0)
    for count, (chance, _) in enumerate(ranked, 1):
        expected += chance
        if (rate := expected / seconds(count)) > best_rate:
            best_count, best_rate = count, rate
    lengths = [0] * len(offers)
    for _, index in ranked[:best_count]:
        lengths[index] += 1
    return lengths, best_rate
