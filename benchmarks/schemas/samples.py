"""Schemas as pydantic and zod write them, and random nestings of JSON Schema's keywords."""

import datetime
import enum
import ipaddress
import random
import uuid
from typing import Annotated, Any, Final, Literal

import jsonschema
from pydantic import AnyUrl, BaseModel, ConfigDict, Field, TypeAdapter

Schema = dict[str, Any]


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "grün"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    barks: bool = True


class Owner(BaseModel):
    """Someone with a pet."""

    name: str = Field(max_length=12, description="The given name")
    pet: Cat | Dog = Field(discriminator="kind")
    colour: Colour | None = None


class Tree(BaseModel):
    value: int
    children: list["Tree"] = Field(default=[], max_length=2)


class Booking(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: uuid.UUID
    day: datetime.date
    created: datetime.datetime
    length: datetime.timedelta
    price: float = Field(ge=0)
    code: str = Field(pattern=r"^[A-Z]{2}-\d{3}$", alias="booking code")


class Host(BaseModel):
    address: ipaddress.IPv4Address
    home: AnyUrl
    place: tuple[float, float]
    colours: set[Colour]
    load: dict[Colour, Annotated[float, Field(gt=0, lt=1)]]
    labels: dict[str, str]


def _object(**properties: Any) -> Schema:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


_PYDANTIC_TYPES: Final[tuple[Any, ...]] = (
    Owner,
    Tree,
    Booking,
    Host,
    list[Cat],
    dict[str, Dog],
    Colour,
    int | None,
    set[int],
)
_SAFE_INTEGER: Final = {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}
_EMAIL: Final = r"^(?!\.)(?!.*\.\.)([\w'+.-]*)[\w+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
_ZOD: Final = (
    _object(age=_SAFE_INTEGER, nick={"anyOf": [{"type": "string"}, {"type": "null"}]}),
    _object(email={"type": "string", "format": "email", "pattern": _EMAIL}),
    _object(home=_object(zip={"type": "string", "pattern": r"^\d{5}$"}), work={"$ref": "#/properties/home"}),
    _object(name={"type": "string"}, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    _object(
        pair={"type": "array", "items": [{"type": "string"}, _SAFE_INTEGER], "minItems": 2, "maxItems": 2}
    ),
    _object(note={"anyOf": [{"not": {}}, {"type": ["string", "null"], "maxLength": 20}]}),
    {"allOf": [{"type": "object", "properties": {key: _SAFE_INTEGER}, "required": [key]} for key in "ab"]},
    {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}},
    {"$ref": "#/definitions/step", "definitions": {"step": _object(done={"type": "boolean", "const": True})}},
)
_LEAVES: Final[tuple[Schema, ...]] = (
    *({"type": kind} for kind in ("boolean", "null", "integer", "number", "string")),
    *({"type": "string", "format": name} for name in ("date", "time", "date-time", "email", "ipv4", "uuid")),
    *({"type": "string", "pattern": p} for p in (r"^#[0-9a-f]{6}$", r"^(yes|no)!?$", r'^"\w{1,4}\\$', r"\d")),
    {"type": "string", "minLength": 2, "maxLength": 8},
    {"type": ["string", "null"], "maxLength": 15},
    {"type": "integer", "minimum": -40, "maximum": 120},
    {"type": "integer", "exclusiveMinimum": 0, "maximum": 1000, "multipleOf": 25},
    {"type": "number", "minimum": -1.5, "exclusiveMaximum": 2.25},
    {"enum": ["north", "north east", "süd", 'a "quote"', "<|im_end|>"]},
    {"enum": [1, 2.5, None, True, "1", [1], {"a": 1}]},
    {"const": "🦙é漢\n"},
    {"type": "array", "items": {"enum": ["a", "b", "c"]}, "uniqueItems": True},
    {},
)
_KEYS: Final = ("name", "id", "type", "items", "properties", "total price", "größe", "a.b", "x\\y", "title")


def _nested(rng: random.Random, depth: int, definitions: Schema) -> Schema:
    def child() -> Schema:
        return _nested(rng, depth - 1, definitions) if depth and rng.random() < 0.5 else rng.choice(_LEAVES)

    kind = rng.choice(("closed", "closed", "open", "array", "tuple", "union", "tagged", "map", "reference"))
    if kind in ("closed", "open"):
        properties = {key: child() for key in rng.sample(_KEYS, rng.randint(1, 4))}
        some = {"type": "object", "properties": properties, "required": list(properties)[::2]}
        return _object(**properties) if kind == "closed" else some
    if kind == "array":
        return {
            "type": "array",
            "items": child(),
            "minItems": rng.randint(0, 2),
            "maxItems": rng.randint(2, 3),
        }
    if kind == "tuple":
        return {"type": "array", "prefixItems": [child(), child()], "minItems": 2, "items": False}
    if kind == "union":
        return {"anyOf": [child(), child()]}
    if kind == "tagged":
        return {"oneOf": [_object(tag={"const": tag}, value=child()) for tag in ("left", "right")]}
    if kind == "map":
        return {"type": "object", "additionalProperties": child(), "maxProperties": 2}
    target = child()
    definitions[name := f"Part{len(definitions)}"] = target
    return {"$ref": f"#/$defs/{name}"}


def varied_schemas(count: int, seed: int = 1) -> list[Schema]:
    schemas = [
        *(TypeAdapter(kind).json_schema() for kind in _PYDANTIC_TYPES),
        *({"$schema": "http://json-schema.org/draft-07/schema#", **schema} for schema in _ZOD),
        *_LEAVES,
    ]
    rng = random.Random(seed)
    while len(schemas) < count:
        definitions: Schema = {}
        schema = _nested(rng, 2, definitions) | ({"$defs": definitions} if definitions else {})
        if schema not in schemas:
            schemas.append(schema)
    return schemas[:count]


def validate(value: Any, schema: Schema) -> None:
    """Formats count too. Raises jsonschema.ValidationError."""
    jsonschema.validate(value, schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
