"""A transcript in each of its formats."""

import html
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final

from backends.protocol import worker_pb2 as pb

Segments = Sequence[pb.Segment]
# These fields are left out when the engine does not report them.
_MEASURES: Final = ("avg_logprob", "no_speech_prob")


def spaced(earlier: str, text: str) -> str:
    """Space `text` to follow `earlier`. Whisper starts each segment with a space; other engines may not."""
    if not earlier:
        return text.lstrip()
    runs_together = earlier[-1].isascii() and text[:1].isascii() and text[:1].isalnum()
    return f" {text}" if runs_together and not earlier[-1].isspace() else text


def plain(segments: Segments) -> str:
    pieces = [""]
    for segment in segments:
        if piece := spaced(pieces[-1], segment.text):
            pieces.append(piece)
    return "".join(pieces).rstrip()


def srt(segments: Segments) -> str:
    return "".join(
        # The format has no escapes, and an arrow would read as a second time line.
        f"{number}\n{_span(segment, ',')}\n{text.replace('-->', '→')}\n\n"
        for number, (segment, text) in enumerate(_cues(segments), start=1)
    )


def vtt(segments: Segments) -> str:
    cues = (
        f"{_span(segment, '.')}\n{html.escape(text, quote=False)}\n\n" for segment, text in _cues(segments)
    )
    return "WEBVTT\n\n" + "".join(cues)


def lrc(segments: Segments) -> str:
    lines = []
    for segment, text in _cues(segments):
        minutes, hundredths = divmod(round(segment.start_s * 100), 6000)
        lines.append(f"[{minutes:02}:{hundredths / 100:05.2f}]{text}\n")
    return "".join(lines)


# By `response_format`: the writer and the media type.
TEXT_FORMATS: Final[dict[str, tuple[Callable[[Segments], str], str]]] = {
    "text": (lambda segments: plain(segments) + "\n", "text/plain"),
    "srt": (srt, "text/plain"),
    "vtt": (vtt, "text/vtt"),
    "lrc": (lrc, "text/plain"),
}


def segment_objects(segments: Segments, temperature: float) -> list[dict[str, Any]]:
    return [
        {
            "id": index,
            "seek": round(segment.window_start_s * 100),
            "start": segment.start_s,
            "end": segment.end_s,
            "text": segment.text,
            "tokens": list(segment.tokens),
            "temperature": temperature,
            "compression_ratio": len(segment.text.encode()) / len(zlib.compress(segment.text.encode())),
            **{name: getattr(segment, name) for name in _MEASURES if segment.HasField(name)},
        }
        for index, segment in enumerate(segments)
    ]


def word_objects(segments: Segments) -> list[dict[str, Any]]:
    words = (word for segment in segments for word in segment.words)
    return [{"word": word.text, "start": word.start_s, "end": word.end_s} for word in words]


def _cues(segments: Segments) -> Iterator[tuple[pb.Segment, str]]:
    """Each segment with its text on one line: a blank line would end the cue."""
    return ((segment, text) for segment in segments if (text := " ".join(segment.text.split())))


def _span(segment: pb.Segment, decimal_mark: str) -> str:
    return f"{_clock(segment.start_s, decimal_mark)} --> {_clock(segment.end_s, decimal_mark)}"


def _clock(time_s: float, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(round(time_s * 1000), 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{decimal_mark}{milliseconds:03}"
