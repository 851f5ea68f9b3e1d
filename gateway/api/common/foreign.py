"""Objects whose `type` this server has no class for. Vendors keep adding them, and histories keep them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Final, TypeVar, get_args

from pydantic import GetCoreSchemaHandler, GetJsonSchemaHandler
from pydantic_core import CoreSchema, core_schema

from backends.protocol import worker_pb2 as pb
from gateway.api.common.attachments import DATA_URL, Attachments
from gateway.api.http.body import Body

BodyT = TypeVar("BodyT", bound=Body)

# These mean something only to the vendor's servers.
_BOOKKEEPING: Final = frozenset(
    (
        "id",
        "call_id",
        "tool_use_id",
        "container_id",
        "caller",
        "created_by",
        "execution",
        "cache_control",
        "citations",
    )
)


@dataclass(frozen=True, slots=True)
class Foreign:
    type: str
    fields: dict[str, Any]

    def string(self, name: str) -> str:
        value = self.fields.get(name)
        return value if isinstance(value, str) else ""

    def label(self, path: str) -> str:
        return by_type(path, self.type)

    def without(self, *names: str) -> dict[str, Any]:
        left_out = _BOOKKEEPING.union(names, ["type"])
        return {name: value for name, value in self.fields.items() if name not in left_out}


def by_type(path: str, kind: str) -> str:
    """An item's name in `ignored`: `input[3]` becomes `input[type=compaction]`."""
    return f"{path.rpartition('[')[0]}[type={kind}]"


@cache
def _known_types(model: type[Body]) -> tuple[str, ...]:
    return get_args(model.model_fields["type"].annotation)


class _ByType:
    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        model = get_args(source)[0]

        def read(value: Any, validate: core_schema.ValidatorFunctionWrapHandler) -> Any:
            kind = value.get("type") if isinstance(value, dict) else None
            if isinstance(kind, str) and kind not in _known_types(model):
                return Foreign(kind[:100], value)
            return validate(value)

        return core_schema.no_info_wrap_validator_function(read, handler.generate_schema(model))

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        return {"anyOf": [handler(schema), {"type": "object", "description": "An object of another type"}]}


# A foreign object is not validated, since it may use a known field's name for something else.
OrForeign = Annotated[BodyT | Foreign, _ByType()]


def as_given(value: Any) -> Any:
    """A validated value as the JSON that the client sent."""
    if isinstance(value, Body):
        return {name: as_given(child) for name, child in value if name in value.model_fields_set}
    if isinstance(value, list):
        return [as_given(item) for item in value]
    return value.fields if isinstance(value, Foreign) else value


def foreign_part(part: Foreign, attachments: Attachments, path: str) -> pb.Part:
    """A part of a message: its text if it has any, and a note if not."""
    if text := part.string("text"):
        return pb.Part(text=text)
    return attachments.omit(f"Content of the type {part.type}", part.label(path))


def readable(value: Any, attachments: Attachments, param: str) -> str:
    """A JSON value as lines for a model. Encrypted and binary data is left out, and reported as `param`."""
    lines = list(_lines("", value))
    notes = [attachments.omit("Some data", param).text] if None in lines else []
    return "\n".join([*filter(None, lines), *notes])


def _lines(name: str, value: Any) -> Iterator[str | None]:
    if isinstance(value, list):
        for item in value:
            yield from _lines(name, item)
    elif isinstance(value, dict):
        is_file = value.get("type") == "base64" or value.get("file_type") in ("image", "pdf")
        for key, child in value.items():
            if key.startswith("encrypted_") or (is_file and key in ("data", "content")):
                yield from [None] if child else []
            # A type is noise beside the text, but may be all that there is to say, as in a timeout.
            elif key not in _BOOKKEEPING and (key != "type" or len(value) == 1):
                yield from _lines(key, child)
    elif isinstance(value, str) and DATA_URL.match(value):
        yield None
    elif value not in (None, ""):
        yield str(value) if name in ("", "text", "content", "data") else f"{name}: {value}"
