"""JSON request bodies: one bounded parser, and errors that name the field."""

import json
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ModelWrapValidatorHandler, ValidationError, model_validator
from pydantic_core import ErrorDetails, InitErrorDetails, from_json

from backends.surrogates import without_lone_surrogates
from gateway.errors import YardError

# The parser's own limit.
MAX_JSON_DEPTH = 200
# This counts strings, objects and lists. Once parsed, each can take hundreds of times its size in the body.
MAX_JSON_VALUES = 300_000
# This counts numbers too, such as token ids, of which the default UPLOAD_LIMIT holds about 3 million.
MAX_JSON_ITEMS = 2**22
MAX_UNKNOWN_FIELDS = 64

# What each bracket adds to the depth.
_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
# The fields that hold a request's prompt or texts, in any dialect.
_INPUT_FIELDS = (
    "messages",
    "system",
    "prompt",
    "suffix",
    "images",
    "input",
    "input_prefix",
    "input_suffix",
    "content",
    "tokens",
    "documents",
    "texts",
    "query",
)
# pydantic's messages for these errors name Python types and our classes, so they are replaced.
_JSON_TYPES = {
    "model_type": "an object",
    "dict_type": "an object",
    "list_type": "a list",
    "string_type": "a string",
    "bool_type": "a boolean",
}

BodyT = TypeVar("BodyT", bound="Body")


class Body(BaseModel):
    """A JSON object in a request. A null means unset, and unknown fields are kept for the receipt."""

    model_config = ConfigDict(extra="allow", defer_build=True, allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="wrap")
    @classmethod
    def _read_as_json(cls, fields: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(fields, dict):
            return validate(fields)
        try:
            body = validate({name: value for name, value in fields.items() if value is not None})
        except ValidationError as failure:
            # An object of another type is not to blame for lacking this type's fields.
            first = failure.errors(include_url=False, include_input=False)[0]
            if not _is_wrong_type(first) or len(first["loc"]) > 1:
                raise
            problem = InitErrorDetails(type="literal_error", loc=("type",), input=None, ctx=first["ctx"])
            raise ValidationError.from_exception_data(cls.__name__, [problem]) from None
        for name, value in fields.items():
            # pydantic would read true as 1.
            if isinstance(value, bool) and type(vars(body).get(name)) in (int, float):
                problem = InitErrorDetails(type="float_type", loc=(name,), input=value)
                raise ValidationError.from_exception_data(cls.__name__, [problem])
        return body

    def unknown(self) -> list[str]:
        """The fields that no model declares, at any depth, as in `messages[].mood`."""
        return list(islice(dict.fromkeys(_unknown_fields(self, "")), MAX_UNKNOWN_FIELDS))

    def drop_input(self) -> None:
        """Empty the fields that hold the prompt."""
        fields = vars(self)
        for name in _INPUT_FIELDS:
            if isinstance(value := fields.get(name), list):
                # Freeing them all in one call would hold the GIL.
                while value:
                    del value[-64:]
            elif isinstance(value, str):
                fields[name] = ""


def _unknown_fields(value: object, path: str) -> Iterator[str]:
    if isinstance(value, Body):
        prefix = f"{path}." if path else ""
        yield from (prefix + name[:100] for name in value.model_extra or ())
        for name, child in vars(value).items():
            if isinstance(child, list | Body):
                yield from _unknown_fields(child, prefix + (type(value).model_fields[name].alias or name))
    elif isinstance(value, list):
        for item in value:
            if isinstance(item, Body):
                yield from _unknown_fields(item, f"{path}[]")


def parse_json(data: bytes) -> dict[str, Any]:
    """Read a JSON object, whatever the content type says: `curl -d` sends none."""
    if not data or data.isspace():
        raise YardError("invalid_request", "The request has no body", "Send a JSON object")
    has_many_items = len(data) > MAX_JSON_VALUES and _count_items(data) > MAX_JSON_VALUES
    try:
        fields = (_decode_slowly if has_many_items else _decode)(data.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _too_deep() from None
        cause = f"The body is not valid JSON: {error}"
        raise YardError("invalid_request", cause, "Send a JSON object in UTF-8") from None
    if not isinstance(fields, dict):
        raise YardError("invalid_request", "The body is not a JSON object", "Send a JSON object")
    return fields


def _decode(data: bytes) -> Any:
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError:
        return from_json(without_lone_surrogates(data), allow_inf_nan=False)


def _decode_slowly(data: bytes) -> Any:
    """For a body of many numbers. This parser calls Python for each, which lets other threads run."""

    def refuse(name: str) -> None:
        raise ValueError(f"{name} is not a number")

    text = without_lone_surrogates(data).decode()
    return json.loads(
        text,
        parse_int=lambda digits: int(digits),
        parse_float=lambda digits: float(digits),
        parse_constant=refuse,
    )


def _count_items(data: bytes) -> int:
    """About how many items it has. It is held to the limits first, since the parser keeps the GIL."""
    strings = (data.count(b'"') - data.count(b'\\"')) // 2
    if strings + _brackets(data) <= MAX_JSON_VALUES and (commas := data.count(b",")) <= MAX_JSON_VALUES:
        return commas
    # Some of those marks may be text, so look at what lies between the strings.
    parts = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MAX_JSON_VALUES + 2)
    structure = b"".join(parts[::2])
    if len(parts) // 2 + _brackets(structure) > MAX_JSON_VALUES:
        cause = f"The body has more than {MAX_JSON_VALUES:,} strings, objects and lists"
    elif (commas := structure.count(b",")) >= MAX_JSON_ITEMS:
        cause = f"The body's lists and objects have more than {MAX_JSON_ITEMS:,} items"
    elif any(
        depth > MAX_JSON_DEPTH for depth in accumulate(_STEPS[mark] for mark in _only_brackets(structure))
    ):
        raise _too_deep()
    else:
        return commas
    raise YardError("invalid_request", cause, "Send less in one request")


def _too_deep() -> YardError:
    return YardError("invalid_request", f"The body nests deeper than {MAX_JSON_DEPTH} levels", "Flatten it")


def _only_brackets(data: bytes) -> bytes:
    return data.translate(None, bytes(set(range(256)) - _STEPS.keys()))


def _brackets(data: bytes) -> int:
    return data.count(b"{") + data.count(b"[")


def validate(model: type[BodyT], fields: dict[str, Any]) -> BodyT:
    try:
        return model.model_validate(fields)
    except ValidationError as failure:
        problems = failure.errors(include_url=False, include_input=False)[:100]
    problem = _most_relevant(problems)
    param = _field_path(problem, fields)
    if problem["type"] == "missing":
        raise YardError("invalid_request", f"{param} is required", "Add it to the request", param=param)
    same_field = [other for other in problems if _field_path(other, fields) == param]
    cause = f"Invalid {param or 'request'}: {_describe(problem, same_field)}"
    raise YardError("invalid_request", cause, "Correct it and send it again", param=param or None)


def _most_relevant(problems: Sequence[ErrorDetails]) -> ErrorDetails:
    """Each branch of a union reports errors. The client meant the one with its `type` that got furthest."""
    found = [p for p in problems if p["loc"][:1] == problems[0]["loc"][:1]]
    return max(found, key=lambda p: (len(p["loc"]), not _is_wrong_type(p)))


def _is_wrong_type(problem: ErrorDetails) -> bool:
    return problem["type"] == "literal_error" and problem["loc"][-1:] == ("type",)


def _describe(problem: ErrorDetails, same_field: Sequence[ErrorDetails]) -> str:
    """`same_field` holds the errors that each branch of a union reported for the same value."""
    if all(other["type"] in _JSON_TYPES for other in same_field):
        types = dict.fromkeys(_JSON_TYPES[other["type"]] for other in same_field)
        return "input should be " + " or ".join(types)
    if problem["type"] in _JSON_TYPES:
        problem = next(other for other in same_field if other["type"] not in _JSON_TYPES)
    message = problem["msg"].removeprefix("Value error, ").replace(" after validation", "")
    return message[:1].lower() + message[1:]


def _field_path(problem: ErrorDetails, value: Any) -> str:
    """Follow the error's location through the input, leaving out pydantic's names for union branches."""
    path = ""
    for index, step in enumerate(problem["loc"], start=1):
        if isinstance(value, list) and isinstance(step, int):
            # The missing item of a pair lies beyond the list's end.
            path, value = f"{path}[{step}]", value[step] if step < len(value) else None
        elif isinstance(value, dict) and step in value:
            path, value = f"{path}.{step}", value[step]
        elif problem["type"] == "missing" and index == len(problem["loc"]):
            path = f"{path}.{step}"
    return path.lstrip(".")[:200]
