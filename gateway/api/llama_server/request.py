"""The requests of /completion and /infill, and their translation."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any, Final, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from backends.protocol import worker_pb2 as pb
from gateway.api.common.fields import (
    INT32_MAX,
    MAX_BIASES,
    MAX_CHOICES,
    MAX_PARTS,
    MAX_PROMPTS,
    MAX_STOP_CHARS,
    Stops,
    TokenId,
    TokenLimit,
    TopLogprobs,
    Window,
    invalid,
    one_constraint,
)
from gateway.api.common.llama_fields import LlamaFields
from gateway.api.http.body import Body

RANDOM_SEED: Final = 2**32 - 1
_MAX_JOBS_BYTES: Final = 16 * 1024**2

Token = Annotated[TokenId, Field(strict=True)]
Name = Annotated[str, Field(max_length=200)]
Bias = Annotated[float, Field(strict=True)] | Literal[False]


def _as_pairs(value: Any) -> Any:
    """OpenAI's form is an object, in which a key of digits is a token id."""
    if not isinstance(value, dict):
        return value
    return [(int(key) if key.isdecimal() and len(key) < 12 else key, bias) for key, bias in value.items()]


class Settings(LlamaFields):
    model: str = ""
    # llama-server has no upper limit, and reads a negative one as greedy.
    temperature: Annotated[float, Field(ge=-1000, le=1000)] | None = None
    n_predict: TokenLimit | None = Field(
        None, validation_alias=AliasChoices("n_predict", "max_completion_tokens", "max_tokens")
    )
    n_cmpl: int = Field(1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n_cmpl", "n"))
    n_keep: Window | None = None
    n_indent: int = Field(0, ge=0, le=INT32_MAX)
    t_max_predict_ms: Window = 0
    n_probs: TopLogprobs = 0
    post_sampling_probs: bool = False
    stop: Stops = Field([])
    logit_bias: Annotated[
        list[tuple[Token | Annotated[str, Field(max_length=MAX_STOP_CHARS)], Bias]],
        Field(max_length=MAX_BIASES, fail_fast=True),
        BeforeValidator(_as_pairs),
    ] = Field([])
    grammar: str = ""
    json_schema: dict[str, Any] | None = None
    stream: bool = False
    return_tokens: bool = False
    response_fields: list[Name] = Field([], max_length=256)
    cache_prompt: bool = True
    id_slot: int = -1
    timings_per_token: bool = False
    return_progress: bool = False

    def jobs(self) -> list[pb.Generate]:
        """One for each result, so that each has timings of its own. They share their prompt in the cache."""
        completions, shared = self._completions(), self._job()
        if (count := len(completions) * self.n_cmpl) > MAX_PROMPTS:
            cause = f"The prompts and n_cmpl make {count} results; the limit is {MAX_PROMPTS}"
            raise invalid(cause, "Split the list over several requests", param="n_cmpl")
        repeated_bytes = (count - 1) * shared.ByteSize()
        repeated_bytes += (self.n_cmpl - 1) * sum(completion.ByteSize() for completion in completions)
        if repeated_bytes > _MAX_JOBS_BYTES:
            cause = f"What is repeated for each result comes to {repeated_bytes} bytes; the limit is 16 MiB"
            raise invalid(cause, "Ask for fewer results in one request", param="prompt")
        jobs = []
        for completion in completions:
            for index in range(self.n_cmpl):
                jobs.append(job := pb.Generate(completion=completion))
                job.MergeFrom(shared)
                if index and self.seed not in (None, -1, RANDOM_SEED):
                    job.sampling.seed = (shared.sampling.seed + index) % RANDOM_SEED
        return jobs

    def ignored(self) -> list[str]:
        asked = {
            "cache_prompt": not self.cache_prompt,
            "id_slot": self.id_slot != -1,
            "n_keep": self.n_keep == -1,
            "timings_per_token": self.timings_per_token,
            "return_progress": self.return_progress,
        }
        return [*super().ignored(), *(name for name in asked if asked[name])]

    def _completions(self) -> list[pb.Completion]:
        raise NotImplementedError

    def _job(self) -> pb.Generate:
        if self.n_probs and self.post_sampling_probs:
            cause = "Probabilities are reported only as they were before sampling"
            raise invalid(cause, "Leave out post_sampling_probs", param="post_sampling_probs")
        job = pb.Generate(
            sampling=self._sampling(),
            constraint=one_constraint(self.grammar, self.json_schema),
            top_logprobs=self.n_probs or None,
            stream=self.stream,
            lora=self.adapter_scales(),
            n_keep=None if self.n_keep == -1 else self.n_keep,
            delta_tokens=self.stream or self.return_tokens,
            return_prompt=not self.response_fields or "prompt" in self.response_fields,
        )
        if self.n_indent or self.t_max_predict_ms > 0:
            job.line_limits.min_indent = self.n_indent
            job.line_limits.max_predict_ms = max(self.t_max_predict_ms, 0)
        return job

    def _sampling(self) -> pb.Sampling:
        sampling = self.sampling(self.n_predict, self.stop)
        if self.seed == RANDOM_SEED:
            sampling.seed = -1
        for target, bias in self.logit_bias:
            value = -math.inf if bias is False else max(-1e4, min(bias, 1e4))
            if isinstance(target, str):
                sampling.text_bias[target] = value
            else:
                sampling.logit_bias[target] = value
        return sampling


class PromptObject(Body):
    prompt_string: str
    multimodal_data: Any = None


Pieces = Annotated[list[Token | str], Field(min_length=1, fail_fast=True)]


class CompletionRequest(Settings):
    # A list that holds a token id is one prompt, and any other list has a prompt in each item.
    prompt: str | PromptObject | Annotated[list[Token | str | PromptObject | Pieces], Field(min_length=1)]

    def _completions(self) -> list[pb.Completion]:
        if not isinstance(self.prompt, list):
            return [_completion(self.prompt)]
        prompts = [item for item in self.prompt if not isinstance(item, int)]
        if len(prompts) == len(self.prompt):
            if len(prompts) > MAX_PROMPTS:
                cause = f"prompt is a list of {len(prompts)}; the limit is {MAX_PROMPTS}"
                raise invalid(cause, "Split the list over several requests", param="prompt")
            return [_completion(prompt) for prompt in prompts]
        pieces = [item for item in self.prompt if isinstance(item, int | str)]
        if len(pieces) < len(self.prompt):
            cause = "prompt has token ids beside a list or an object"
            raise invalid(cause, "Put each prompt's token ids in a list of their own", param="prompt")
        return [_completion(pieces)]


def _completion(prompt: str | PromptObject | Sequence[int | str]) -> pb.Completion:
    completion = pb.Completion(raw=True, echo=False)
    if isinstance(prompt, PromptObject):
        if prompt.multimodal_data:
            remedy = "Send pictures to /v1/chat/completions"
            raise invalid("A raw prompt cannot hold media", remedy, param="prompt.multimodal_data")
        prompt = prompt.prompt_string
    if isinstance(prompt, str):
        completion.prompt.text = prompt
        return completion
    for kind, run in groupby(prompt, type):
        if kind is int:
            completion.pieces.add(tokens=map(int, run))
        else:
            completion.pieces.extend(pb.Input(text=str(text)) for text in run)
    return completion


class Chunk(Body):
    text: str
    filename: Annotated[str, Field(max_length=4096)] = "tmp"


class InfillRequest(Settings):
    input_prefix: str
    input_suffix: str
    input_extra: list[Chunk] = Field([], max_length=MAX_PARTS, fail_fast=True)
    # The part of the cursor's line that comes before the cursor.
    prompt: str = ""

    def _completions(self) -> list[pb.Completion]:
        chunks = [pb.FileChunk(filename=chunk.filename, text=chunk.text) for chunk in self.input_extra]
        return [
            pb.Completion(
                prompt=pb.Input(text=self.input_prefix + self.prompt),
                suffix=self.input_suffix,
                repository=pb.Repository(chunks=chunks),
                raw=True,
                echo=False,
            )
        ]

    def _job(self) -> pb.Generate:
        job = super()._job()
        # An editor sends what it has, and relies on the server to keep what fits.
        job.trim = True
        return job
