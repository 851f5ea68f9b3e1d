"""Text to speech."""

import base64
from collections.abc import AsyncGenerator
from typing import Annotated, Final, Literal

from pydantic import Field, field_validator
from starlette.responses import Response

from backends.protocol import worker_pb2 as pb
from gateway.api.common.dispatch import resolve_model, run_request
from gateway.api.common.receipt import receipt_header
from gateway.api.common.wire import EVENT_STREAM, sse
from gateway.api.http.blank import NOT_BLANK
from gateway.api.http.body import Body
from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Router, openai_error
from gateway.api.http.streaming import stream_response
from gateway.catalog import Model

router = Router()

MEDIA_TYPES: Final = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
}
MAX_CHARACTERS = 100_000
# A file that is sent whole is held in memory.
MAX_WHOLE_CHARACTERS = 4096
# wav and flac headers hold the length, which a stream cannot know. A text this short is sent whole.
SHORT_CHARACTERS = 200

Name = Annotated[str, Field(max_length=200)]


class SpeechBody(Body):
    model: str | None = None
    input: Annotated[str, Field(max_length=MAX_CHARACTERS), NOT_BLANK]
    voice: Name = ""
    instructions: str = ""
    language: Name = ""
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] | None = None
    speed: float | None = Field(None, ge=0.25, le=4)
    sample_rate: int | None = Field(None, ge=8000, le=48000)
    stream: bool | None = None
    stream_format: Literal["audio", "sse"] = "audio"

    @field_validator("voice", mode="before")
    @classmethod
    def _name_voice(cls, voice: object) -> object:
        """OpenAI also takes `{"id": ...}`, and Piper's speakers have numbers."""
        voice = voice.get("id", voice) if isinstance(voice, dict) else voice
        return str(voice) if type(voice) is int else voice

    @field_validator("response_format", "sample_rate", mode="before")
    @classmethod
    def _empty_is_unset(cls, value: object) -> object:
        """An empty string or zero means unset, as in LocalAI."""
        return None if value in ("", 0) else value


@router.post("/v1/audio/speech", "/audio/speech", body=SpeechBody)
async def speech(context: RequestContext) -> Response:
    """Speak a text; mp3 unless told otherwise."""
    return await _speak(context, "mp3")


@router.post("/tts", "/v1/tts", body=SpeechBody)
async def tts(context: RequestContext) -> Response:
    """Speak a text; wav unless told otherwise."""
    return await _speak(context, "wav")


async def _speak(context: RequestContext, default_format: str) -> Response:
    body = await context.parse(SpeechBody)
    model = await resolve_model(context, body.model, "speech")
    file_format = body.response_format or default_format
    job = pb.Speak(
        text=body.input,
        voice=body.voice,
        format=file_format,
        speed=body.speed,
        sample_rate=body.sample_rate,
        language=body.language,
        instructions=body.instructions,
        stream=_streams(body, file_format),
    )
    ignored = body.unknown() + (["stream"] if job.stream and body.stream is False else [])
    if body.stream_format == "sse":
        events = _events(context, model, job, ignored)
        return await stream_response(context, events, EVENT_STREAM, lambda error: sse(openai_error(error)))
    if not job.stream:
        async with run_request(context, model, pb.Request(speak=job)) as reply:
            audio = b"".join([event.audio async for event in reply])
        return Response(
            audio, media_type=MEDIA_TYPES[file_format], headers=receipt_header(reply.receipt(ignored))
        )

    headers: dict[str, str] = {}

    async def chunks() -> AsyncGenerator[bytes, None]:
        async with run_request(context, model, pb.Request(speak=job)) as reply:
            async for event in reply:
                if not headers:
                    headers.update(receipt_header(reply.receipt(ignored)))
                yield event.audio

    return await stream_response(
        context, chunks(), MEDIA_TYPES[file_format], None, lambda: headers, ping=None
    )


async def _events(
    context: RequestContext, model: Model, job: pb.Speak, ignored: list[str]
) -> AsyncGenerator[bytes, None]:
    async with run_request(context, model, pb.Request(speak=job)) as reply:
        yield b""
        async for event in reply:
            yield sse({"type": "speech.audio.delta", "audio": base64.b64encode(event.audio).decode()})
    yield sse({"type": "speech.audio.done", "llamayard": reply.receipt(ignored)})


def _streams(body: SpeechBody, file_format: str) -> bool:
    if body.stream_format == "sse":
        return True
    if body.stream is None:
        return file_format not in ("wav", "flac") or len(body.input) > SHORT_CHARACTERS
    return body.stream or len(body.input) > MAX_WHOLE_CHARACTERS
