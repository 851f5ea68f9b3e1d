"""Cuts a recording of any length into the stretches that Whisper hears, in bounded memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from backends.media.decoding import Samples

SAMPLE_RATE = 16_000
FRAME = SAMPLE_RATE // 10
# Whisper's encoder takes 30 seconds. The cut falls in the last 8 of them.
WINDOW_FRAMES = 300
EARLIEST_CUT = 220
# Whisper invents words for silence, and takes as long over it as over speech. This is about -70 dBFS.
SILENCE_RMS = 3e-4
MARGIN_FRAMES = 2


@dataclass(frozen=True, slots=True)
class Window:
    """Empty `samples` stand for silence."""

    start_s: float
    end_s: float
    samples: Samples


def windows(blocks: Iterable[Samples]) -> Iterator[Window]:
    """Cover the recording, end to end. A cut falls in a pause where there is one."""
    held: list[Samples] = []
    held_size = position = 0

    def cut(beyond: int) -> Iterator[Window]:
        nonlocal held, held_size, position
        rest = np.concatenate(held)
        while rest.size > beyond:
            size, silent = _next_stretch(rest[: WINDOW_FRAMES * FRAME], rest.size <= WINDOW_FRAMES * FRAME)
            yield Window(
                position / SAMPLE_RATE, (position + size) / SAMPLE_RATE, rest[: 0 if silent else size]
            )
            rest, position = rest[size:], position + size
        held, held_size = [rest], rest.size

    for block in blocks:
        held.append(block)
        held_size += block.size
        if held_size > WINDOW_FRAMES * FRAME:
            yield from cut(WINDOW_FRAMES * FRAME)
    if held_size:
        yield from cut(0)


def _next_stretch(samples: Samples, is_last: bool) -> tuple[int, bool]:
    """The size of the leading stretch, and whether it is silent."""
    frames = np.pad(samples, (0, -samples.size % FRAME)).reshape(-1, FRAME)
    loudness = frames.std(axis=1)
    sounding = np.flatnonzero(loudness > SILENCE_RMS)
    if not sounding.size:
        return samples.size, True
    if sounding[0] > MARGIN_FRAMES:
        return int(sounding[0] - MARGIN_FRAMES) * FRAME, True
    if (end := int(sounding[-1]) + 1 + MARGIN_FRAMES) < len(frames) or is_last:
        return min(end * FRAME, samples.size), False
    # Three frames together tell a pause from the gap inside a word.
    pauses = np.convolve(loudness[EARLIEST_CUT:], np.ones(3), "valid")
    return (EARLIEST_CUT + 1 + int(pauses.argmin())) * FRAME + FRAME // 2, False
