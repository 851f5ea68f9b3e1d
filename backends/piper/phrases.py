"""Cuts text into pieces that are each quick to speak."""

import re
from collections.abc import Iterator, Sequence

# About 12 seconds of speech. Time and memory grow faster than the length, and voices slur beyond it.
MAX_PHONEMES = 200

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")


def paragraphs(text: str) -> list[str]:
    # Piper reads `[[...]]` as phonemes, and espeak-ng takes control characters as commands.
    plain = re.sub(r"\[(?=\[)", "[ ", _CONTROL.sub(" ", text))
    return [paragraph for part in re.split(r"\n\s*\n", plain) if (paragraph := " ".join(part.split()))]


def phrases(sentence: Sequence[str], limit: int = MAX_PHONEMES) -> Iterator[list[str]]:
    """Cut a long sentence's phonemes after a comma, or else between words."""
    start = 0
    while len(sentence) - start > limit:
        places = range(start + limit, start + limit // 2, -1)
        commas = (place for place in places if sentence[place - 1] in (",", ";", ":"))
        spaces = (place for place in places if sentence[place - 1] == " ")
        end = next(commas, None) or next(spaces, start + limit)
        yield list(sentence[start:end])
        start = end
    if start < len(sentence):
        yield list(sentence[start:])
