"""Finds out from trial renderings how a Jinja template writes tool calls and thoughts."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Final

from backends.prompt import formats
from backends.prompt.chat import probing
from backends.prompt.chat.turns import Call, Turn
from backends.prompt.formats import CallFormat
from backends.prompt.thinking import AnswerMarks, Thinking, answer_marks_in, is_harmony, thinking_in

_ASK: Final = Turn("user", ("probe-question",))
_HERMES_EXAMPLE: Final = re.compile(r'<tool_call>\s*\{"name":[^\n]*"arguments":')
_NEXT: Final = Turn("user", ("probe-next",))
_ANSWER: Final = Turn("assistant", (probing.ANSWER,))


def _calls(*arguments: Mapping[str, str]) -> Turn:
    calls = [
        Call(f"{probing.ID}{index}", probing.NAME, dict(each), json.dumps(each))
        for index, each in enumerate(arguments)
    ]
    return Turn("assistant", calls=tuple(calls))


def _context(*values: str) -> list[Turn]:
    turn = _calls(*({"probe_key": value} for value in values))
    return [_ASK, turn, *(Turn("tool", ("probe-result",), call.name, call_id=call.id) for call in turn.calls)]


class Detector:
    """`trial` renders turns, and gives "" if the template refuses them. Each runs when first needed."""

    def __init__(self, source: str, trial: Callable[..., str]) -> None:
        self._source = source
        self._trial = trial

    @cached_property
    def native_format(self) -> CallFormat | None:
        if self._written_format:
            return self._written_format
        # SmolLM3's template asks for a format, but leaves it to the caller to write earlier calls as text.
        return formats.HERMES if _HERMES_EXAMPLE.search(self._trial([_ASK], tools=True)) else None

    @cached_property
    def _written_format(self) -> CallFormat | None:
        if is_harmony(self._source):
            return formats.HARMONY

        def shown(row: CallFormat) -> bool:
            return row.appears_in(self._call_trial, probing.NAME, "probe_key")

        by_source = (row for sign, row in formats.FORMATS_BY_SOURCE.items() if sign in self._source)
        row = next(filter(shown, formats.CALL_FORMATS), None)
        row = row or (self._probed_format() if self._renders_calls else None)
        if (row is None or not row.trigger) and shown(formats.LLAMA_3):
            return formats.LLAMA_3
        return row or next(by_source, None)

    @property
    def call_format(self) -> CallFormat:
        return self.native_format or (formats.HERMES if "<tool_call>" in self._source else formats.BARE_JSON)

    @cached_property
    def thinking(self) -> Thinking | None:
        if known := thinking_in(self._source + self._thought_trial):
            return known
        if probing.THOUGHT not in self._thought_trial:
            return None
        return probing.probe_thinking(self._thought_trial, self._after_question([]))

    @cached_property
    def answer_marks(self) -> AnswerMarks:
        return answer_marks_in(self._source + self._thought_trial)

    @cached_property
    def lists_tools(self) -> bool:
        """Its own listing is of use only if it asks for a format that can be read back."""
        return self.native_format is not None and "probe-description" in self._trial([_ASK], tools=True)

    @property
    def shows_calls(self) -> bool:
        return self.shows_results and self._renders_calls

    @property
    def shows_results(self) -> bool:
        # One that drops calls and lists no tools was not written for them, whatever it does with a result.
        knows_tools = self._written_format is not None and (self._renders_calls or self.lists_tools)
        return knows_tools and "probe-result" in self._call_trial

    @cached_property
    def arguments_as_json(self) -> bool:
        shown = self._trial(_context("probe-value"), tools=True)
        return "probe-value" not in shown or "{'probe_key'" in shown

    @cached_property
    def shows_parallel_calls(self) -> bool:
        turns = _context("probe-value", "probe-second")
        return "probe-second" in self._trial(turns, tools=True, as_json=self.arguments_as_json)

    def with_strings_escaped(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        """A template that only puts quotes around a Python string would show the model broken calls."""
        if not (quote := self._unescaped_quote):
            return turns

        def escaped(call: Call) -> Call:
            table = str.maketrans({"\\": "\\\\", quote: "\\" + quote})
            pairs = call.arguments.items()
            return replace(
                call, arguments={k: v.translate(table) if isinstance(v, str) else v for k, v in pairs}
            )

        return [replace(turn, calls=tuple(map(escaped, turn.calls))) for turn in turns]

    @cached_property
    def _unescaped_quote(self) -> str:
        if self.call_format.arguments != "python":
            return ""
        return self._trial(_context("probe\\value"), tools=True).partition("probe\\value")[2][:1]

    @property
    def _renders_calls(self) -> bool:
        return "probe-value" in self._call_trial

    @cached_property
    def _call_trial(self) -> str:
        return self._after_question(_context("probe-value")[1:], tools=True, as_json=self.arguments_as_json)

    @cached_property
    def _thought_trial(self) -> str:
        return self._after_question([replace(_ANSWER, reasoning=probing.THOUGHT)])

    def _probed_format(self) -> CallFormat | None:
        turns = (_calls(probing.ARGUMENTS), _calls(probing.ARGUMENTS, probing.ARGUMENTS), _ANSWER)
        shown = (
            self._after_question([turn, _NEXT], tools=True, as_json=self.arguments_as_json) for turn in turns
        )
        row = probing.probe_calls(*(text.partition(_NEXT.text)[0] for text in shown))
        # What the prompt itself ends with is never seen in a reply.
        prompt = self._after_question([], tools=True).rstrip()
        return None if row and row.trigger and prompt.endswith(row.trigger) else row

    def _after_question(self, turns: Sequence[Turn], **options: bool) -> str:
        return self._trial([_ASK, *turns], **options).partition(_ASK.text)[2]
