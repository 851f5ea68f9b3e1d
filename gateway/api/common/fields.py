"""Request fields that several dialects have, with their ranges and the stated limits."""

import io
import json
from collections.abc import Callable, MutableSequence, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Final

from pydantic import (
    AfterValidator,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import CoreSchema, core_schema

from backends.markers import MAX_DRY_BREAKER_CHARS, MAX_DRY_BREAKERS
from backends.protocol import worker_pb2 as pb
from gateway.api.http.body import Body
from gateway.api.http.context import has_huge_body
from gateway.errors import YardError

MAX_CHOICES: Final = 64
MAX_PROMPTS: Final = 256
MAX_MESSAGES: Final = 10_000
MAX_PARTS: Final = 1000
MAX_PICTURES: Final = 64
MAX_TOOLS: Final = 512
MAX_STOPS: Final = 64
MAX_STOP_CHARS: Final = 1024
MAX_BIASES: Final = 4096
MAX_TOP_LOGPROBS: Final = 20
MAX_SCHEMA_BYTES: Final = 256 * 1024
MAX_TOOLS_BYTES: Final = 1024 * 1024
INT32_MAX: Final = 2**31 - 1
# As a number of tokens to generate.
NO_LIMIT: Final = -1
_ENCODER: Final = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


def as_list(value: Any, to_item: Callable[[str], Any] = str) -> Any:
    if not isinstance(value, str | list):
        raise ValueError("input should be a string or a list")
    return [to_item(value)] if isinstance(value, str) else value


@dataclass(frozen=True)
class OrString:
    """Lets a bare string stand for a list of one. A union would put its branches in error messages."""

    to_item: Callable[[str], Any] = str

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        listed = partial(as_list, to_item=self.to_item)
        return core_schema.no_info_before_validator_function(listed, handler(source))

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        return {"anyOf": [{"type": "string"}, handler(schema)]}


OR_TEXT: Final = OrString(lambda text: {"type": "text", "text": text})


def _not_zero(count: int) -> int:
    if count == 0:
        raise ValueError(f"input should be at least 1, or {NO_LIMIT} for no limit")
    return count


def _in_steps(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """pydantic would hold the GIL for the whole of a long list, so it gets one only to word the error."""
    is_long = isinstance(value, list) and len(value) > 1024
    is_sound = is_long and all(type(token) is int and 0 <= token <= INT32_MAX for token in value)
    return value if is_sound else validate(value)


TokenId = Annotated[int, Field(ge=0, le=INT32_MAX)]
TokenIds = Annotated[
    list[Annotated[TokenId, Field(strict=True)]], Field(fail_fast=True), WrapValidator(_in_steps)
]
TokenLimit = Annotated[int, Field(ge=NO_LIMIT)]
TokenBudget = Annotated[TokenLimit, AfterValidator(_not_zero)]
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Temperature = Annotated[float, Field(ge=0, le=2)]
Weight = Annotated[float, Field(ge=0, le=1000)]
Window = Annotated[int, Field(ge=-1, le=INT32_MAX)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_CHARS)]],
    Field(max_length=MAX_STOPS),
    OrString(),
]
Breakers = Annotated[
    list[Annotated[str, Field(max_length=MAX_DRY_BREAKER_CHARS)]], Field(max_length=MAX_DRY_BREAKERS)
]

_TOKEN_IDS: Final = TypeAdapter[list[int]](TokenIds, config={"defer_build": True})


def as_inputs(value: Any) -> Any:
    """One text, or one array of token ids, is a list of one."""
    if isinstance(value, list) and value and isinstance(value[0], int):
        # Checked before it is wrapped, so that an error has the index that the client sees.
        return [_TOKEN_IDS.validate_python(value)]
    return as_list(value)


def add_tokens(field: MutableSequence[int], tokens: Sequence[int]) -> None:
    """Fill a message's field in steps, since one call for a million ids would hold the GIL."""
    for at in range(0, len(tokens), 16384):
        field.extend(tokens[at : at + 16384])


def as_input(item: str | Sequence[int]) -> pb.Input:
    if isinstance(item, str):
        return pb.Input(text=item)
    add_tokens((message := pb.Input()).tokens, item)
    return message


class SamplingFields(Body):
    """Each has the name of its field in `pb.Sampling`."""

    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: Window | None = None
    min_p: Probability | None = None
    typical_p: Probability | None = None
    repeat_penalty: Weight | None = None
    repeat_last_n: Window | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    mirostat: Annotated[int, Field(ge=0, le=2)] | None = None
    mirostat_tau: Weight | None = None
    mirostat_eta: Weight | None = None
    ignore_eos: bool | None = None
    dry_multiplier: Weight | None = None
    dry_base: Weight | None = None
    dry_allowed_length: Annotated[int, Field(ge=0, le=INT32_MAX)] | None = None
    dry_penalty_last_n: Window | None = None
    dry_sequence_breakers: Breakers | None = None
    xtc_probability: Probability | None = None
    xtc_threshold: Probability | None = None

    def sampling(self, max_tokens: int | None, stops: list[str]) -> pb.Sampling:
        values = {name: getattr(self, name) for name in SamplingFields.model_fields}
        # LocalAI and Ollama clients send zero for "off"; the sampler's "off" is one.
        values |= {name: 1.0 for name in ("typical_p", "repeat_penalty") if values[name] == 0}
        # As in llama-server, a base below one stands for the default.
        if self.dry_base is not None and self.dry_base < 1:
            del values["dry_base"]
        if self.dry_sequence_breakers is not None:
            values["dry_sequence_breakers"] = json.dumps(self.dry_sequence_breakers)
        if max_tokens == NO_LIMIT:
            # Left unset, it would fall back to the config's limit.
            max_tokens = INT32_MAX
        return pb.Sampling(
            max_tokens=None if max_tokens is None else min(max_tokens, INT32_MAX),
            stop=[stop for stop in stops if stop],
            **values,
        )


def invalid(cause: str, remedy: str, *, param: str) -> YardError:
    return YardError("invalid_request", cause, remedy, param=param)


def missing(param: str) -> YardError:
    return invalid(f"{param} is required", "Add it to the request", param=param)


def json_text(value: Any, param: str) -> str:
    """JSON for the worker, in the client's key order."""
    try:
        if not has_huge_body.get():
            return _ENCODER.encode(value)
        text = io.StringIO()
        for piece in _ENCODER.iterencode(value):
            text.write(piece)
        return text.getvalue()
    except ValueError:
        raise invalid(f"{param} holds a number that is too large", "Use a smaller one", param=param) from None


def within_size(text: str, param: str) -> str:
    if (size_bytes := len(text.encode())) > MAX_SCHEMA_BYTES:
        cause = f"{param} is {size_bytes} bytes, and the limit is {MAX_SCHEMA_BYTES}"
        raise invalid(cause, "Make it smaller, for instance by sharing definitions", param=param)
    return text


def schema_constraint(schema: dict[str, Any] | None, param: str) -> pb.Constraint:
    """With no schema, the reply is any JSON object."""
    text = json_text({"type": "object"} if schema is None else schema, param)
    return pb.Constraint(json_schema=within_size(text, param), param=param)


def one_constraint(
    grammar: str, json_schema: dict[str, Any] | None, formatted: pb.Constraint | None = None
) -> pb.Constraint | None:
    """The constraint in llama.cpp's two fields, or in the dialect's own. A request may have only one."""
    given = []
    if grammar:
        given.append(pb.Constraint(gbnf=within_size(grammar, "grammar"), param="grammar"))
    if json_schema is not None:
        given.append(schema_constraint(json_schema, "json_schema"))
    if formatted is not None:
        given.append(formatted)
    if len(given) > 1:
        cause = f"Both {given[0].param} and {given[1].param} constrain the reply"
        raise invalid(cause, "Send only one", param=given[0].param)
    return given[0] if given else None
