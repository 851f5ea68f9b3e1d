"""JSON, SSE and NDJSON encoding. It runs for every token, so it works on plain dicts for speed."""

import uuid
from collections.abc import Sequence
from typing import Any, Final

from pydantic_core import to_json
from starlette.responses import Response

from backends.protocol import worker_pb2 as pb

Json = dict[str, Any]

EVENT_STREAM: Final = "text/event-stream"
# JSON has no minus infinity; OpenAI writes this for a token that cannot occur.
LEAST_LOGPROB: Final = -9999.0


def json_response(content: Json | list[Json]) -> Response:
    return Response(to_json(content), media_type="application/json")


def sse(data: Json) -> bytes:
    return b"data: %b\n\n" % _one_line(data)


def named_sse(data: Json) -> bytes:
    """An event that is named after its `type`."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), _one_line(data))


def ndjson(data: Json) -> bytes:
    return _one_line(data) + b"\n"


def _one_line(data: Json) -> bytes:
    line = to_json(data)
    if line.isascii():
        return line
    # httpx, and so the Ollama client, also splits lines at these three characters.
    line = line.replace(b"\xc2\x85", rb"\u0085")
    return line.replace(b"\xe2\x80\xa8", rb"\u2028").replace(b"\xe2\x80\xa9", rb"\u2029")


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


def token_logprobs(entries: Sequence[pb.TokenLogprob]) -> list[Json]:
    """The shape that OpenAI's chats and responses, and Ollama, have in common."""
    return [
        _token(entry) | {"top_logprobs": [_token(other) for other in entry.alternatives]} for entry in entries
    ]


def _token(entry: pb.TokenLogprob) -> Json:
    return {"token": token_text(entry.piece), "logprob": logprob_value(entry), "bytes": list(entry.piece)}
