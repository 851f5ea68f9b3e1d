"""The tools that Anthropic defines and the client runs. Other vendors' models need them described."""

import re
from typing import Final

from gateway.api.common.wire import Json

_VERSIONED: Final = re.compile(r"(bash|text_editor|memory)_([0-9]{8})")
# The versions of the text editor that dropped `undo_edit`, and that gave `insert` a field of its own.
_WITHOUT_UNDO: Final = "20250429"
_WITH_INSERT_TEXT: Final = "20250728"

_STRING: Final = {"type": "string"}
_FILE_COMMANDS: Final = ("view", "create", "str_replace", "insert")
_FILE_FIELDS: Final = {
    "path": _STRING,
    "view_range": {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2},
    "file_text": _STRING,
    "old_str": _STRING,
    "insert_line": {"type": "integer"},
    "new_str": _STRING,
}


def built_in(kind: str) -> tuple[str, Json] | None:
    """The description and input schema for a tool's `type`, such as `bash_20250124`."""
    if not (found := _VERSIONED.fullmatch(kind)):
        return None
    family, version = found.groups()
    if family == "bash":
        about = "Run `command` in a bash shell that keeps its state, or set `restart` to get a new shell."
        return about, _schema({"command": _STRING, "restart": {"type": "boolean"}})
    if family == "memory":
        about = "Keep notes between conversations, as files under /memories. Look there before you start. "
        about += _file_commands("insert_text")
        about += " `delete` removes `path`, and `rename` moves `old_path` to `new_path`."
        fields = _FILE_FIELDS | dict.fromkeys(("insert_text", "old_path", "new_path"), _STRING)
        return about, _schema(
            {"command": {"enum": [*_FILE_COMMANDS, "delete", "rename"]}} | fields, "command"
        )
    inserted = "insert_text" if version >= _WITH_INSERT_TEXT else "new_str"
    about, commands = f"Read and edit text files. {_file_commands(inserted)}", list(_FILE_COMMANDS)
    if version < _WITHOUT_UNDO:
        about += " `undo_edit` takes back the last change to the file."
        commands.append("undo_edit")
    fields = {"command": {"enum": commands}} | _FILE_FIELDS | {inserted: _STRING}
    return about, _schema(fields, "command", "path")


def _file_commands(inserted: str) -> str:
    return (
        "`view` shows the file or folder at `path`, or only the lines in `view_range` "
        "(first and last, from 1; -1 is the end). `create` writes `file_text` to it. "
        "`str_replace` puts `new_str` in place of `old_str`, which must occur exactly once. "
        f"`insert` adds `{inserted}` after the line `insert_line` (0 is the start)."
    )


def _schema(properties: Json, *required: str) -> Json:
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return schema | {"additionalProperties": False}
