"""Finds out from trial renderings how a Jinja template writes tool calls and thoughts."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Final

from backends.prompt import formats
from backends.prompt.chat.turns import Call, Turn
from backends.prompt.formats import CallFormat

_ASK: Final = Turn("user", ("probe-question",))
_HERMES_EXAMPLE: Final = re.compile(r'<tool_call>\s*\{"name":[^\n]*"arguments":')


def _context(*values: str) -> list[Turn]:
    calls = [
        Call(f"probe000{index}", "probe_tool", {"probe_key": value}, f'{{"probe_key": "{value}"}}')
        for index, value in enumerate(values)
    ]
    results = [Turn("tool", ("probe-result",), call.name, call_id=call.id) for call in calls]
    return [_ASK, Turn("assistant", calls=tuple(calls)), *results]


class Detector:
    """`trial` renders turns, and gives "" if the template refuses them. Each runs when first needed."""

    def __init__(self, source: str, trial: Callable[..., str]) -> None:
        self._source = source
        self._trial = trial

    @cached_property
    def native_format(self) -> CallFormat | None:
        if formats.is_harmony(self._source):
            return formats.HARMONY
        shown = self._call_trial.partition("probe-question")[2]
        return next(
            (row for row in formats.CALL_FORMATS if row.appears_in(shown, "probe_tool", "probe_key")), None
        )

    @property
    def call_format(self) -> CallFormat:
        return self.native_format or (formats.HERMES if "<tool_call>" in self._source else formats.BARE_JSON)

    @cached_property
    def lists_tools(self) -> bool:
        """Its own listing is of use only if it asks for a format that can be read back."""
        listing = self._trial([_ASK], tools=True)
        # SmolLM3's template asks for a format, but leaves it to the caller to write earlier calls as text.
        asks_for_hermes = _HERMES_EXAMPLE.search(listing) is not None
        return "probe-description" in listing and (self.native_format is not None or asks_for_hermes)

    @property
    def shows_results(self) -> bool:
        return self.native_format is not None and "probe-result" in self._call_trial

    @cached_property
    def arguments_as_json(self) -> bool:
        shown = self._trial(_context("probe-value"), tools=True)
        return "probe-value" not in shown or "{'probe_key'" in shown

    @cached_property
    def shows_parallel_calls(self) -> bool:
        turns = _context("probe-value", "probe-second")
        return "probe-second" in self._trial(turns, tools=True, as_json=self.arguments_as_json)

    @cached_property
    def _call_trial(self) -> str:
        return self._trial(_context("probe-value"), tools=True, as_json=self.arguments_as_json)
