"""Calls that a client sends back in another order than the model wrote them in."""

import json
from collections.abc import Mapping
from typing import Any

from backends.protocol import worker_pb2 as pb
from gateway.api.common.tools import past_call

# No model wrote a longer call, so it is in no cache, and parsing it would hold the GIL.
_MAX_REORDERED_CHARS = 1024**2


def restore_argument_order(chat: pb.Chat, schemas: Mapping[str | None, dict[str, Any] | None]) -> None:
    """Claude Code adds the defaults that a call left out, before its other arguments.

    The whole call would then miss the cache. Models write in the schema's order, so the call is put in that.
    """
    for call in (call for message in chat.messages for call in message.tool_calls):
        properties = (schemas.get(call.name) or {}).get("properties")
        if isinstance(properties, dict) and len(call.arguments_json) <= _MAX_REORDERED_CHARS:
            arguments = json.loads(call.arguments_json or "{}")
            if _starts_with_default(arguments, properties):
                ordered = {name: arguments[name] for name in properties if name in arguments} | arguments
                call.CopyFrom(past_call(call.id, call.name, ordered))


def _starts_with_default(arguments: dict[str, Any], properties: dict[str, Any]) -> bool:
    first = next(iter(arguments), "")
    schema = properties.get(first)
    return (
        isinstance(schema, dict) and "default" in schema and (first, schema["default"]) in arguments.items()
    )
