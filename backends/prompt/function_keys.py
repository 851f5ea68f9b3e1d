"""The `function:` section of a LocalAI model config."""

import json
from dataclasses import dataclass
from typing import Any, Final

honoured_function_keys: Final = frozenset(
    {
        "disable_no_action",
        "no_action_function_name",
        "no_action_description_name",
        "function_name_key",
        "function_arguments_key",
        "response_regex",
        "json_regex_match",
        "argument_regex",
        "argument_regex_key_name",
        "argument_regex_value_name",
        "capture_llm_results",
        "replace_llm_results",
        "replace_function_results",
        "automatic_tool_parsing_fallback",
        "grammar.disable",
        "grammar.parallel_calls",
        "grammar.disable_parallel_new_lines",
        "grammar.mixed_mode",
        "grammar.no_mixed_free_string",
        "grammar.prefix",
        "grammar.schema_type",
        "grammar.triggers",
    }
)

Rewrites = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class FunctionKeys:
    # The extra tool through which a model that must call something answers in words; empty if disabled.
    no_action: str
    no_action_description: str
    name_key: str
    arguments_key: str
    response_regex: tuple[str, ...]
    json_regex: tuple[str, ...]
    argument_regex: tuple[str, ...]
    key_group: str
    value_group: str
    capture: tuple[str, ...]
    reply_rewrites: Rewrites
    call_rewrites: Rewrites
    parse_without_tools: bool
    grammar: bool
    parallel: bool
    parallel_new_lines: bool
    mixed: bool
    prefix: str
    schema_type: str
    trigger: str

    @property
    def patterns(self) -> tuple[str, ...]:
        """Every regex. If there is one, calls are found only once the reply is whole."""
        rewrites = (pattern for pattern, _ in self.reply_rewrites + self.call_rewrites)
        return (*self.response_regex, *self.json_regex, *self.argument_regex, *self.capture, *rewrites)


def _flag(value: Any) -> bool:
    return str(value).strip().lower() in ("true", "yes", "on", "1")


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _texts(value: Any) -> tuple[str, ...]:
    return tuple(map(str, _items(value)))


def _rewrites(value: Any) -> Rewrites:
    rows = (row for row in _items(value) if isinstance(row, dict) and row.get("key"))
    return tuple((str(row["key"]), str(row.get("value") or "")) for row in rows)


def read_function_keys(function_json: str) -> FunctionKeys:
    keys = json.loads(function_json or "{}") or {}
    grammar = keys["grammar"] if isinstance(keys.get("grammar"), dict) else {}
    words = [row.get("word") if isinstance(row, dict) else row for row in _items(grammar.get("triggers"))]
    return FunctionKeys(
        no_action=""
        if _flag(keys.get("disable_no_action"))
        else str(keys.get("no_action_function_name") or "answer"),
        no_action_description=str(
            keys.get("no_action_description_name") or "Reply in words, using no other tool"
        ),
        name_key=str(keys.get("function_name_key") or "name"),
        arguments_key=str(keys.get("function_arguments_key") or "arguments"),
        response_regex=_texts(keys.get("response_regex")),
        json_regex=_texts(keys.get("json_regex_match")),
        argument_regex=_texts(keys.get("argument_regex")),
        key_group=str(keys.get("argument_regex_key_name") or "key"),
        value_group=str(keys.get("argument_regex_value_name") or "value"),
        capture=_texts(keys.get("capture_llm_results")),
        reply_rewrites=_rewrites(keys.get("replace_llm_results")),
        call_rewrites=_rewrites(keys.get("replace_function_results")),
        parse_without_tools=_flag(keys.get("automatic_tool_parsing_fallback")),
        grammar=not _flag(grammar.get("disable")),
        parallel=_flag(grammar.get("parallel_calls")),
        parallel_new_lines=not _flag(grammar.get("disable_parallel_new_lines")),
        mixed=_flag(grammar.get("mixed_mode")) and not _flag(grammar.get("no_mixed_free_string")),
        prefix=str(grammar.get("prefix") or ""),
        schema_type=str(grammar.get("schema_type") or ""),
        trigger=next((str(word) for word in words if word), ""),
    )
