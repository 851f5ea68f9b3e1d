"""The tools that OpenAI defines and the client runs. Other vendors' models need them described."""

from dataclasses import dataclass
from typing import Final

from gateway.api.common.tools import arguments_object
from gateway.api.common.wire import Json


@dataclass(frozen=True)
class BuiltIn:
    description: str
    properties: Json
    required: tuple[str, ...]
    # The field of a call's item that holds the arguments, and what the item needs beyond the model's.
    field: str
    defaults: Json

    @property
    def parameters(self) -> Json:
        schema = {"type": "object", "properties": self.properties, "required": list(self.required)}
        return schema | {"additionalProperties": False}

    def call_fields(self, arguments: str) -> Json | None:
        """None if the arguments are cut short or do not make a call of this type."""
        given = arguments_object(arguments)
        if given is None:
            return None
        # A client states the parameters of its own search, so only it can check them.
        if self.field == "arguments":
            return {"arguments": given, "execution": "client"}
        if not given.keys() >= set(self.required):
            return None
        return {self.field: self.defaults | given}

    def arguments(self, item: Json) -> Json:
        """The reverse of `call_fields`, so that the model reads its call as it wrote it."""
        given = item.get(self.field)
        fields = given.items() if isinstance(given, dict) else ()
        return {name: value for name, value in fields if value not in (None, self.defaults.get(name))}


_STRING: Final = {"type": "string"}
_STRINGS: Final = {"type": "array", "items": _STRING}
_INTEGER: Final = {"type": "integer"}

BUILT_IN: Final = {
    "local_shell": BuiltIn(
        'Run a program on the user\'s machine. The command is a list, as in ["bash", "-lc", "ls"].',
        {"command": _STRINGS, "working_directory": _STRING, "timeout_ms": _INTEGER},
        ("command",),
        "action",
        {"type": "exec", "env": {}},
    ),
    "shell": BuiltIn(
        "Run shell command lines on the user's machine, one after another.",
        {"commands": _STRINGS, "timeout_ms": _INTEGER, "max_output_length": _INTEGER},
        ("commands",),
        "action",
        {},
    ),
    "apply_patch": BuiltIn(
        "Create, update or delete one file. To create it, start each line of the diff with +. To update it, "
        "start each hunk with the line @@, and each of its lines with a space (kept), - (removed) "
        "or + (added).",
        {"type": {"enum": ["create_file", "update_file", "delete_file"]}, "path": _STRING, "diff": _STRING},
        ("type", "path"),
        "operation",
        {"diff": ""},
    ),
    "tool_search": BuiltIn(
        "Search for more tools, which you can then call.", {"query": _STRING}, ("query",), "arguments", {}
    ),
}
