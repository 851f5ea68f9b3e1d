"""Any common audio file to mono samples, a little at a time."""

from collections.abc import Iterator
from typing import BinaryIO

import av
import numpy as np
from numpy.typing import NDArray

from backends.errors import WorkerError

Samples = NDArray[np.float32]

# FFmpeg also reads playlists, which would make it open the files and URLs that an upload names.
_SELF_CONTAINED = {
    "format_whitelist": "wav,w64,mp3,mov,ogg,matroska,flac,aac,aiff,caf,au,amr,asf,avi,mpeg,mpegts,wv",
    "protocol_whitelist": "none",
}
# No speech survives a lower rate, and resampling one frame of it could take gigabytes.
MIN_SAMPLE_RATE = 1000
BLOCK_SAMPLES = 16_384


class Recording:
    """Raises WorkerError for a file with no readable sound."""

    def __init__(self, file: BinaryIO) -> None:
        self.damaged_packets = 0
        try:
            self._container = av.open(file, "r", container_options=_SELF_CONTAINED, metadata_errors="ignore")
        except (av.FFmpegError, OSError, ValueError):
            raise _unreadable("is not audio in a known format") from None
        streams = self._container.streams.audio
        if not streams or streams[0].codec_context is None:
            self._container.close()
            raise _unreadable("holds no sound track that can be decoded")
        self._stream = streams[0]
        self.sample_rate: int = self._stream.codec_context.sample_rate

    def blocks(self, sample_rate: int) -> Iterator[Samples]:
        """Decode once through. Damaged packets are skipped and counted."""
        resampler, shape = None, None
        with self._container:
            for frame in self._frames():
                if frame.sample_rate < MIN_SAMPLE_RATE:
                    raise _unreadable(f"has a sample rate of only {frame.sample_rate} Hz")
                # Files that were joined end to end change their rate on the way.
                if shape != (found := (frame.sample_rate, frame.layout.name, frame.format.name)):
                    yield from _resampled(resampler, None)
                    resampler, shape = av.AudioResampler("flt", "mono", sample_rate, BLOCK_SAMPLES), found
                yield from _resampled(resampler, frame)
            yield from _resampled(resampler, None)
        if resampler is None and self.damaged_packets:
            raise _unreadable("is too damaged to decode")

    def _frames(self) -> Iterator[av.AudioFrame]:
        try:
            for packet in self._container.demux(self._stream):
                try:
                    yield from self._stream.decode(packet)
                except av.FFmpegError:
                    self.damaged_packets += 1
        except (av.FFmpegError, OSError):
            self.damaged_packets += 1


def _resampled(resampler: av.AudioResampler | None, frame: av.AudioFrame | None) -> Iterator[Samples]:
    """No frame flushes the resampler."""
    try:
        for converted in resampler.resample(frame) if resampler else ():
            yield np.nan_to_num(converted.to_ndarray()[0].astype(np.float32)).clip(-1, 1)
    except av.FFmpegError:
        raise _unreadable("has a sample rate or channel layout that cannot be converted") from None


def _unreadable(problem: str) -> WorkerError:
    return WorkerError(
        "invalid_request", f"The file {problem}", "Send wav, mp3, m4a, ogg, webm or flac", param="file"
    )
