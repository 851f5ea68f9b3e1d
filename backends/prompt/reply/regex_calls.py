"""Finds calls in a whole reply with the regular expressions of a config's `function:` section."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Final

from backends.prompt.function_keys import FunctionKeys, Rewrites
from backends.prompt.reply.arguments import dump, parameter_types, typed_value
from backends.prompt.reply.calls import whole_call
from backends.prompt.reply.patterns import find_all, replace_all

_MAX_JSON_ATTEMPTS: Final = 256


def find_calls(reply: str, keys: FunctionKeys, tools: Mapping[str, Any]) -> tuple[str, list[tuple[str, str]]]:
    """The reply's text, and each call's name and arguments."""
    cleaned = _rewrite(reply, keys.reply_rewrites)
    text = _rewrite(cleaned, keys.call_rewrites)
    calls = [
        (name, _arguments(match.groupdict().get(keys.arguments_key) or "", keys, tools.get(name, {})))
        for pattern in keys.response_regex
        for match in find_all(pattern, text)
        if (name := match.groupdict().get(keys.name_key))
    ]
    if not calls:
        pieces = next(filter(None, (_first_groups(pattern, text) for pattern in keys.json_regex)), [])
        values = (value for piece in pieces or [text] for value in _json_objects(piece))
        found = filter(None, (whole_call(value, keys.name_key, keys.arguments_key) for value in values))
        calls = [call for call in found if pieces or call[0] in tools]
    if not calls:
        return cleaned, []
    captured = (piece for pattern in keys.capture for piece in _first_groups(pattern, reply))
    return next(captured, "").strip(), calls


def _rewrite(text: str, rewrites: Rewrites) -> str:
    for pattern, replacement in rewrites:
        text = replace_all(pattern, replacement, text)
    return text


def _first_groups(pattern: str, text: str) -> list[str]:
    return [match[1] for match in find_all(pattern, text) if match.groups() and match[1]]


def _arguments(text: str, keys: FunctionKeys, parameters: Mapping[str, Any]) -> str:
    if not keys.argument_regex:
        return text.strip() or "{}"
    values: dict[str, Any] = {}
    for pattern in keys.argument_regex:
        for match in find_all(pattern, text):
            key, value = (match.groupdict().get(group) for group in (keys.key_group, keys.value_group))
            if key and value is not None:
                types = parameter_types(parameters, key)
                values.setdefault(key, value if types == {"any"} else typed_value(value, types))
    return dump(values)


def _json_objects(text: str) -> Iterator[Any]:
    position = 0
    for _ in range(_MAX_JSON_ATTEMPTS):
        if (position := text.find("{", position)) == -1:
            return
        try:
            value, position = json.JSONDecoder(strict=False).raw_decode(text, position)
        except (ValueError, RecursionError):
            position += 1
        else:
            yield value
