"""Custom tools take free text. Templates know only functions, so each becomes a function of one string."""

import json
import re
from typing import Final

from backends.protocol import worker_pb2 as pb
from gateway.api.common.tools import arguments_object, make_tool, past_call

_PARAMETERS: Final = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text"}},
    "required": ["input"],
    "additionalProperties": False,
}
_OPENING: Final = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# Whole characters of a JSON string. The first half of a surrogate pair waits for what follows it.
_CHARACTERS: Final = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}(?:\\u[dD][c-fC-F][0-9a-fA-F]{2}|(?=[^\\]|\\[^u]|\\u(?![dD][c-fC-F])..)))*+"
)
_SURROGATE: Final = re.compile("[\ud800-\udfff]")


def custom_tool(name: str, description: str, syntax: str = "", grammar: str = "") -> pb.Tool:
    """The grammar is shown to the model, but not enforced."""
    if grammar:
        description = f"{description}\n\nThe input must match this {syntax} grammar:\n{grammar}".lstrip()
    return make_tool(name, description, _PARAMETERS, strict=False)


def past_custom_call(call_id: str, name: str, text: str) -> pb.ToolCall:
    return past_call(call_id, name, {"input": text})


class InputReader:
    """Takes a call's input out of its JSON arguments as they arrive."""

    def __init__(self) -> None:
        self._unread = ""
        self._is_open = False

    def feed(self, arguments: str) -> str:
        self._unread += arguments
        if not self._is_open:
            if not (opening := _OPENING.match(self._unread)):
                return ""
            self._is_open, self._unread = True, self._unread[opening.end() :]
        whole = _CHARACTERS.match(self._unread)
        text = whole[0] if whole else ""
        self._unread = self._unread[len(text) :]
        return _SURROGATE.sub("\ufffd", json.loads(f'"{text}"', strict=False))

    def finish(self) -> str:
        """The input of a model that did not keep to the schema: its one string, or else all that it wrote."""
        if self._is_open or '{"input":"'.startswith("".join(self._unread.split())):
            return ""
        arguments = arguments_object(self._unread) or {}
        text = arguments.get("input", next(iter(arguments.values())) if len(arguments) == 1 else None)
        return text if isinstance(text, str) else self._unread


def input_of(arguments: str) -> str:
    reader = InputReader()
    return reader.feed(arguments) + reader.finish()
