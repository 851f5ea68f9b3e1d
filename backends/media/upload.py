"""The recording of a Transcribe job, however it came."""

import io
from typing import BinaryIO

from backends.protocol import worker_pb2 as pb


def open_audio(job: pb.Transcribe) -> BinaryIO:
    return open(job.audio_path, "rb") if job.audio_path else io.BytesIO(job.audio)
