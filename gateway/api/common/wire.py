"""JSON, SSE and NDJSON encoding. It runs for every token, so it works on plain dicts for speed."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any, Final

from pydantic_core import PydanticSerializationError, to_json
from starlette.responses import Response

from backends.protocol import worker_pb2 as pb
from gateway.api.http.long_json import Chunk, LongJson, LongJsonResponse, json_array, one_line

Json = dict[str, Any]

EVENT_STREAM: Final = "text/event-stream"
# JSON has no minus infinity; OpenAI writes this for a token that cannot occur.
LEAST_LOGPROB: Final = -9999.0


def json_response(content: Json | list[Json]) -> Response:
    try:
        return Response(to_json(content), media_type="application/json")
    except PydanticSerializationError:
        return LongJsonResponse(LongJson.of(content))


def sse(data: Json) -> bytes:
    return b"data: %b\n\n" % one_line(data)


def named_sse(data: Json) -> bytes:
    """An event that is named after its `type`."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), one_line(data))


def ndjson(data: Json) -> bytes:
    return one_line(data) + b"\n"


def long_sse(data: Json) -> Chunk:
    """These three take data that may hold a `LongArray`."""
    try:
        return sse(data)
    except PydanticSerializationError:
        return LongJson.of(data, b"data: ", b"\n\n")


def long_named_sse(data: Json) -> Chunk:
    try:
        return named_sse(data)
    except PydanticSerializationError:
        return LongJson.of(data, b"event: %b\ndata: " % data["type"].encode(), b"\n\n")


def long_ndjson(data: Json) -> Chunk:
    try:
        return ndjson(data)
    except PydanticSerializationError:
        return LongJson.of(data, after=b"\n")


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def logprob_value(entry: pb.TokenLogprob) -> float | None:
    if not entry.HasField("logprob"):
        return None
    return min(entry.logprob, 0.0) if entry.logprob > LEAST_LOGPROB else LEAST_LOGPROB


def token_text(piece: bytes) -> str:
    """A token that holds only part of a UTF-8 character is written as escaped bytes, as OpenAI does."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def token_ids(tokens: Sequence[int]) -> object:
    return json_array(tokens, int, 1024)


def per_token(entries: Sequence[pb.TokenLogprob], convert: Callable[[pb.TokenLogprob], object]) -> object:
    """An entry has up to 21 tokens, and a reply hundreds of choices, so few are converted at once."""
    return json_array(entries, convert, 4)


def token_logprobs(entries: Sequence[pb.TokenLogprob]) -> object:
    """The shape that OpenAI's chats and responses, and Ollama, have in common."""
    return per_token(entries, _with_alternatives)


def _with_alternatives(entry: pb.TokenLogprob) -> Json:
    return _token(entry) | {"top_logprobs": [_token(other) for other in entry.alternatives]}


def _token(entry: pb.TokenLogprob) -> Json:
    return {"token": token_text(entry.piece), "logprob": logprob_value(entry), "bytes": list(entry.piece)}
