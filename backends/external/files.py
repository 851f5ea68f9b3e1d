"""The jobs that an external backend takes or answers through a file: transcription, speech and images."""

import importlib.util
import io
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from backends.errors import WorkerError
from backends.external.options import INT32_LIMIT, model_options, seed
from backends.external.proxy_call import ProxyCall
from backends.media.options import DEFAULT_STEPS
from backends.media.upload import open_audio
from backends.protocol import localai_pb2 as wire
from backends.protocol import worker_pb2 as pb

NS_PER_S = 1e9


def transcribe(proxy_call: ProxyCall) -> pb.Finished:
    job, media = proxy_call.call.request.transcribe, proxy_call.spec.media
    with open_audio(job) as audio, _scratch("audio.wav" if audio.read(4) == b"RIFF" else "audio") as path:
        audio.seek(0)
        with path.open("wb") as copy:
            shutil.copyfileobj(audio, copy)
        request = wire.TranscriptRequest(
            path=str(path),
            language=job.language or media.language,
            threads=proxy_call.spec.threads,
            translate=job.translate if job.HasField("translate") else media.translate,
            prompt=job.prompt,
            temperature=job.temperature,
            timestamp_granularities=["segment", "word"] if job.word_times else [],
            identity=proxy_call.link.identity,
        )
        transcript: wire.Transcript = proxy_call.ask(proxy_call.link.stub.AudioTranscription, request)
    segments = [
        pb.Segment(**_timed(part), tokens=part.tokens, words=[pb.Word(**_timed(word)) for word in part.words])
        for part in transcript.segments
    ]
    if not segments and transcript.text:
        segments = [pb.Segment(end_s=transcript.audio_s, text=transcript.text)]
    for segment in segments:
        proxy_call.send(pb.Event(segment=segment))
    audio_s = transcript.audio_s or max((segment.end_s for segment in segments), default=0)
    return pb.Finished(language=transcript.language, audio_s=audio_s)


def _timed(part: wire.Transcript.Segment | wire.Transcript.Word) -> dict[str, Any]:
    return {"start_s": part.start_ns / NS_PER_S, "end_s": part.end_ns / NS_PER_S, "text": part.text}


def speak(proxy_call: ProxyCall) -> pb.Finished:
    job = proxy_call.call.request.speak
    if job.speed not in (0, 1):
        proxy_call.ignored.append("speed")
    with _scratch("speech.wav") as path:
        request = wire.SpeechRequest(
            text=job.text,
            model_file=model_options(proxy_call.spec).model_file,
            path=str(path),
            voice=job.voice or proxy_call.spec.media.voice,
            language=job.language or None,
            instructions=job.instructions or None,
            identity=proxy_call.link.identity,
        )
        audio = _collect(proxy_call, proxy_call.ask(proxy_call.link.stub.TTS, request), path)
    is_as_asked = job.format == "wav" and audio.startswith(b"RIFF") and not job.sample_rate
    for data in [audio] if is_as_asked else filter(None, _converted(proxy_call, audio, job)):
        proxy_call.send(pb.Event(audio=data))
    return pb.Finished()


def _converted(proxy_call: ProxyCall, audio: bytes, job: pb.Speak) -> Iterator[bytes]:
    if not importlib.util.find_spec("av"):
        raise WorkerError(
            "unsupported_operation",
            f"Turning the external backend's wav into {job.format} needs the `audio` extra",
            'Ask for wav, or run `make install` or `pipx install --force ".[audio]"` in the clone',
            param="response_format",
        )
    from backends.media.decoding import Recording
    from backends.media.encoding import Encoder

    try:
        recording = Recording(io.BytesIO(audio))
    except WorkerError:
        raise proxy_call.link.failure("the file that it wrote is not audio") from None
    encoder = Encoder(job, recording.sample_rate)
    yield from map(encoder.add, recording.blocks(recording.sample_rate))
    yield encoder.finish()


def draw(proxy_call: ProxyCall) -> pb.Finished:
    job = proxy_call.call.request.draw
    first_seed = seed(job if job.HasField("seed") else proxy_call.spec.sampling)
    for index in range(job.n or 1):
        with _scratch("image.png") as path:
            request = wire.ImageRequest(
                prompt=job.prompt,
                negative_prompt=job.negative_prompt,
                width=job.width,
                height=job.height,
                steps=job.steps or proxy_call.spec.media.steps or DEFAULT_STEPS,
                seed=(first_seed + index) % INT32_LIMIT,
                path=str(path),
                identity=proxy_call.link.identity,
            )
            image = _collect(proxy_call, proxy_call.ask(proxy_call.link.stub.GenerateImage, request), path)
        if not image.startswith(b"\x89PNG"):
            raise proxy_call.link.failure("the file that it wrote is not a PNG")
        proxy_call.send(pb.Event(image=image))
    return pb.Finished()


@contextmanager
def _scratch(name: str) -> Iterator[Path]:
    # The gateway removes a worker's own folder even after a crash.
    with TemporaryDirectory(dir=Path.cwd(), ignore_cleanup_errors=True) as folder:
        yield Path(folder, name)


def _collect(proxy_call: ProxyCall, result: wire.Result, path: Path) -> bytes:
    if not result.success:
        raise proxy_call.link.failure(result.message[:500] or "it gave no reason")
    if not path.is_file():
        raise WorkerError(
            "external_backend_failed",
            f"The external backend reported success, but wrote no file at {path}",
            "It must run as this server's user, and share its temporary folder (TMPDIR)",
        )
    return path.read_bytes()
