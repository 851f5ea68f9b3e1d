"""Mono samples to an audio file, a little at a time."""

import io
from fractions import Fraction
from typing import Final

import av

from backends.errors import WorkerError
from backends.media.decoding import Samples
from backends.protocol import worker_pb2 as pb

# Container, codec, and the rate that the format implies. OpenAI's headerless pcm is 24 kHz.
FORMATS: Final = {
    "wav": ("wav", "pcm_s16le", None),
    "pcm": ("s16le", "pcm_s16le", 24_000),
    "flac": ("flac", "flac", None),
    "mp3": ("mp3", "libmp3lame", None),
    "aac": ("adts", "aac", None),
    "opus": ("ogg", "libopus", 48_000),
}
BIT_RATE = 64_000


class _Pipe(io.BytesIO):
    """A muxer that cannot seek leaves the lengths in its header open, as a stream needs."""

    def seekable(self) -> bool:
        return False


class Encoder:
    """Makes the file that a Speak job asks for. Raises WorkerError for a rate that the format lacks."""

    def __init__(self, job: pb.Speak, source_rate: int) -> None:
        container, codec, implied_rate = FORMATS[job.format]
        rates = av.Codec(codec, "w").audio_rates
        rate = job.sample_rate or implied_rate or source_rate
        if rates and rate not in rates:
            if job.sample_rate:
                raise WorkerError(
                    "invalid_request",
                    f"{job.format} has no sample rate of {rate}",
                    f"Choose one of {', '.join(map(str, sorted(rates)))}",
                    param="sample_rate",
                )
            rate = min(rates, key=lambda other: abs(other - source_rate))
        self._source_rate, self._position = source_rate, 0
        self._file = _Pipe() if job.stream else io.BytesIO()
        # "bitexact" drops the encoder's name, which leaves wav its usual 44-byte header.
        options = {"fflags": "+bitexact", "flush_packets": "1"}
        self._container = av.open(self._file, "w", format=container, container_options=options)
        stream = self._container.add_stream(codec, rate=rate, layout="mono")
        assert isinstance(stream, av.AudioStream)
        stream.bit_rate = BIT_RATE
        self._stream = stream

    def add(self, samples: Samples) -> bytes:
        """The bytes that are ready to send; none unless the job is streamed."""
        if samples.size:
            frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="flt", layout="mono")
            frame.sample_rate, frame.time_base = self._source_rate, Fraction(1, self._source_rate)
            frame.pts = self._position
            self._position += samples.size
            self._container.mux(self._stream.encode(frame))
        return b"" if self._file.seekable() else self._take()

    def finish(self) -> bytes:
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._take()

    def _take(self) -> bytes:
        data = self._file.getvalue()
        self._file.seek(0)
        self._file.truncate()
        return data
