"""Speech to text."""

import math
from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal

from pydantic import Field
from starlette.datastructures import FormData
from starlette.responses import JSONResponse, Response

from backends.protocol import worker_pb2 as pb
from gateway.api.audio import transcripts
from gateway.api.audio.upload import run_on_upload, uploaded_file
from gateway.api.common.dispatch import resolve_model
from gateway.api.common.receipt import receipt_header
from gateway.api.common.wire import EVENT_STREAM, sse
from gateway.api.http.body import Body, validate
from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Router, openai_error
from gateway.api.http.streaming import stream_response
from gateway.fleet import Reply

router = Router()

# Whisper keeps only the last 223 tokens, and tokenizes the whole prompt for every window.
MAX_PROMPT_CHARACTERS = 10_000


class TranscriptionForm(Body):
    model: str | None = None
    language: str = Field("", max_length=100)
    prompt: str = Field("", max_length=MAX_PROMPT_CHARACTERS)
    response_format: Literal["json", "verbose_json", "text", "srt", "vtt", "lrc"] | None = None
    temperature: float | None = Field(None, ge=0, le=1)
    timestamp_granularities: tuple[Literal["segment", "word"], ...] = ()
    translate: bool | None = None
    stream: bool = False


@router.post("/v1/audio/transcriptions", "/audio/transcriptions", takes_audio=True)
async def transcriptions(context: RequestContext) -> Response:
    """Transcribe the recording in the multipart field `file`."""
    return await _transcribe(context, to_english=False)


@router.post("/v1/audio/translations", "/audio/translations", takes_audio=True)
async def translations(context: RequestContext) -> Response:
    """Translate the recording in the multipart field `file` into English text."""
    return await _transcribe(context, to_english=True)


async def _transcribe(context: RequestContext, to_english: bool) -> Response:
    upload, form = uploaded_file(context.form), validate(TranscriptionForm, _fields(context.form))
    model = await resolve_model(context, form.model, "transcription")
    verbose = form.response_format == "verbose_json" and not form.stream
    job = pb.Transcribe(
        language=form.language,
        prompt=form.prompt,
        translate=to_english or form.translate,
        temperature=form.temperature,
        word_times=verbose and "word" in form.timestamp_granularities,
    )
    unused = {
        "timestamp_granularities": form.timestamp_granularities and not verbose,
        "response_format": form.stream and form.response_format not in (None, "json", "text"),
        "translate": to_english and form.translate is False,
    }
    ignored = form.unknown() + [field for field, is_unused in unused.items() if is_unused]
    running = run_on_upload(context, model, job, upload)
    if form.stream:
        events = _events(running, ignored)
        return await stream_response(context, events, EVENT_STREAM, lambda error: sse(openai_error(error)))

    async with running as reply:
        segments = [event.segment async for event in reply]
    if job.word_times and segments and not any(segment.words for segment in segments):
        ignored.append("timestamp_granularities")
    receipt = reply.receipt(ignored)
    if form.response_format in transcripts.TEXT_FORMATS:
        write, media_type = transcripts.TEXT_FORMATS[form.response_format]
        return Response(write(segments), media_type=media_type, headers=receipt_header(receipt))
    translated = job.translate if job.HasField("translate") else model.spec.media.translate
    answer = _answer(form, segments, reply.finished, "translate" if translated else "transcribe")
    return JSONResponse({**answer, "llamayard": receipt})


def _answer(
    form: TranscriptionForm, segments: transcripts.Segments, finished: pb.Finished, task: str
) -> dict[str, Any]:
    answer: dict[str, Any] = {"text": transcripts.plain(segments)}
    # With no format named, LocalAI's clients expect segments too.
    if form.response_format != "json":
        answer["segments"] = transcripts.segment_objects(segments, form.temperature or 0)
    if form.response_format == "verbose_json":
        answer |= {"task": task, "language": finished.language, "duration": finished.audio_s}
        if "word" in form.timestamp_granularities:
            answer["words"] = transcripts.word_objects(segments)
    return answer | {"usage": {"type": "duration", "seconds": math.ceil(finished.audio_s)}}


async def _events(
    running: AbstractAsyncContextManager[Reply], ignored: list[str]
) -> AsyncGenerator[bytes, None]:
    text = ""
    async with running as reply:
        yield b""
        async for event in reply:
            if delta := transcripts.spaced(text, event.segment.text):
                text += delta
                yield sse({"type": "transcript.text.delta", "delta": delta})
    yield sse({"type": "transcript.text.done", "text": text, "llamayard": reply.receipt(ignored)})
    yield b"data: [DONE]\n\n"


def _fields(form: FormData) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in form.multi_items():
        # A form has no null, so an empty field is one that is not set.
        if not isinstance(value, str) or not value:
            continue
        if name.removesuffix("[]") == "timestamp_granularities":
            fields.setdefault("timestamp_granularities", []).append(value)
        else:
            fields[name.removesuffix("[]")] = value
    return fields
