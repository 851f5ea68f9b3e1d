"""/v1/completions, and LocalAI's /v1/edits."""

import codecs
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Annotated

from pydantic import BeforeValidator, Field
from starlette.responses import Response

from backends.protocol import worker_pb2 as pb
from gateway.api.common.dispatch import resolve_model
from gateway.api.common.fields import (
    MAX_PROMPTS,
    TokenIds,
    TokenLimit,
    TopLogprobs,
    as_input,
    as_inputs,
    invalid,
)
from gateway.api.common.generation import GenerationSpec, prepare
from gateway.api.common.wire import Json, logprob_value, per_token, token_text
from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Router
from gateway.api.openai.reply import answer
from gateway.api.openai.request import GenerationRequest

router = Router()


Prompts = Annotated[
    list[str | Annotated[TokenIds, Field(min_length=1)]],
    Field(min_length=1, max_length=MAX_PROMPTS),
    BeforeValidator(as_inputs, json_schema_input_type=str | list[int] | list[str | list[int]]),
]


class TextRequest(GenerationRequest):
    max_tokens: TokenLimit | None = None
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(lambda v: None if v is False else v)] = None
    echo: bool | None = None

    def ignored(self) -> list[str]:
        return super().ignored() + self.overruled(self.max_tokens)

    def jobs(self, prompts: Sequence[str | list[int]], shared: pb.Completion) -> list[pb.Generate]:
        if (count := len(prompts) * self.n) > MAX_PROMPTS:
            cause = (
                f"{len(prompts)} prompts with n = {self.n} make {count} choices; the limit is {MAX_PROMPTS}"
            )
            raise invalid(cause, "Split the list over several requests", param="n")
        settings = self.job(self.max_tokens, self.logprobs)
        settings.completion.CopyFrom(shared)
        if len(prompts) > 1 and (size_bytes := settings.ByteSize() * len(prompts)) > 16 * 1024**2:
            cause = f"The settings, repeated for each prompt, come to {size_bytes} bytes; the limit is 16 MiB"
            raise invalid(cause, "Split the list over several requests", param="prompt")
        jobs = []
        for prompt in prompts:
            jobs.append(job := pb.Generate(completion=pb.Completion(prompt=as_input(prompt))))
            job.MergeFrom(settings)
        return jobs


class CompletionRequest(TextRequest):
    prompt: Prompts
    suffix: str | None = None
    best_of: int | None = None


class EditRequest(TextRequest):
    instruction: str
    input: Prompts = Field([""])


@router.post(
    "/v1/completions", "/completions", "/v1/engines/{model:path}/completions", body=CompletionRequest
)
async def complete(context: RequestContext) -> Response:
    """Continue a text, or each text of a list."""
    body = await context.parse(CompletionRequest)
    body.model = context.request.path_params.get("model", body.model)
    model = await resolve_model(context, body.model, "completion")
    shared = pb.Completion(suffix=body.suffix, echo=body.echo)
    ignored = body.ignored() + ([] if body.best_of in (None, 1, body.n) else ["best_of"])
    spec = await prepare(context, lambda _: GenerationSpec(model, body.jobs(body.prompt, shared), ignored))
    return await answer(context, body, spec, TextFormatter(body, "text_completion"))


@router.post("/v1/edits", "/edits", body=EditRequest)
async def edit(context: RequestContext) -> Response:
    """Rewrite a text by an instruction, through the model's `edit` template."""
    body = await context.parse(EditRequest)
    model = await resolve_model(context, body.model, "completion")
    shared = pb.Completion(instruction=body.instruction, echo=body.echo)
    spec = await prepare(
        context, lambda _: GenerationSpec(model, body.jobs(body.input, shared), body.ignored())
    )
    return await answer(context, body, spec, TextFormatter(body, "edit"))


class TextFormatter:
    id_prefix = "cmpl-"

    def __init__(self, body: TextRequest, kind: str) -> None:
        self.whole_object = self.chunk_object = kind
        self._with_logprobs = body.logprobs is not None
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def whole(self, choice: pb.Delta) -> Json:
        return self._choice(choice) | {"finish_reason": choice.finish_reason}

    def opening(self, choice_count: int) -> Iterable[Json]:
        return ()

    def piece(self, delta: pb.Delta) -> Json | None:
        return self._choice(delta) if delta.text or delta.logprobs else None

    def ping(self, index: int) -> Json | None:
        """Benchmark clients would take a chunk with no text for the first token."""
        return None

    def ending(self, delta: pb.Delta) -> Json:
        return {"index": delta.choice, "text": "", "logprobs": None, "finish_reason": delta.finish_reason}

    def _choice(self, delta: pb.Delta) -> Json:
        logprobs = self._logprobs(delta) if self._with_logprobs else None
        return {"index": delta.choice, "text": delta.text, "logprobs": logprobs, "finish_reason": None}

    def _logprobs(self, delta: pb.Delta) -> Json:
        entries, offsets = delta.logprobs, self._offsets[delta.choice]
        return {
            "tokens": per_token(entries, lambda entry: token_text(entry.piece)),
            "token_logprobs": per_token(entries, logprob_value),
            "top_logprobs": per_token(entries, _likeliest),
            "text_offset": per_token(entries, lambda entry: offsets.advance(entry.piece)),
        }


def _likeliest(entry: pb.TokenLogprob) -> Json | None:
    """The alternatives, and the chosen token even when it is not among them."""
    if not entry.HasField("logprob"):
        return None
    likeliest: Json = {}
    for other in (*entry.alternatives, entry):
        # Two tokens can have the same text. The likelier one comes first, and is kept.
        likeliest.setdefault(token_text(other.piece), logprob_value(other))
    return likeliest


class _Offsets:
    """Counts characters over tokens that may each hold part of one."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters = 0

    def advance(self, piece: bytes) -> int:
        start = self._characters
        self._characters += len(self._decoder.decode(piece))
        return start
