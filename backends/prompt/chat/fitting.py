"""Fits a chat's order of roles to a Jinja template, with only the rewrites that the template needs."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Final

from backends.prompt.chat import roles
from backends.prompt.chat import turns as rewrite
from backends.prompt.chat.detection import Detector
from backends.prompt.chat.turns import Call, Conversation, Turn
from backends.prompt.escape import ESCAPE

Render = Callable[[Sequence[Turn]], str]
Rewrite = Callable[[Sequence[Turn]], list[Turn]]

_PROBE_TEXT: Final = re.compile(r"probe-\d+-")
_TEXT_MARK: Final = re.compile(f"{ESCAPE}t\\d+;")
_LATE_SYSTEM: Final = ("system user system assistant system user", "user assistant user system")


def _sample(words: str) -> list[Turn]:
    """A chat with a turn for each word, and numbered texts. A word that is not handled here is a role."""
    turns = []
    call_id = "probe0000"
    for index, word in enumerate(words.split()):
        text = (f"probe-{index}-",)
        if word in ("call", "text+call", "same-id"):
            call_id = call_id if word == "same-id" else f"probe{index:04}"
            arguments = {"probe_key": f"probe-value-{index}-"}
            call = Call(call_id, "probe_tool", arguments, json.dumps(arguments))
            turns.append(Turn("assistant", text if word == "text+call" else (), "", "probe-thought", (call,)))
        elif word == "result":
            turns.append(Turn("tool", text, "probe_tool", call_id=call_id))
        elif word == "orphan":
            turns.append(Turn("tool", text, call_id="probe9999"))
        else:
            turns.append(Turn("assistant") if word == "empty" else Turn(word, text))
    return turns


def _shows(turns: Sequence[Turn], shown: str) -> bool:
    """Whether every text and call is there, and the texts in order, a first system message aside."""
    texts = [turn.text for turn in turns if turn.text]
    found = list(dict.fromkeys(_PROBE_TEXT.findall(shown)))
    if turns and turns[0].role == "system" and texts[0] in found:
        found.remove(texts.pop(0))
    values = [call.arguments["probe_key"] for turn in turns for call in turn.calls]
    return bool(shown) and found == texts and all(value in shown for value in values)


class RoleFitter:
    """`trial` renders turns with or without tools, and gives "" if the template refuses them.

    A rewrite applies if it changes the chat and the template fails a sample of that kind of chat. The choice
    does not depend on the rest of the chat, so appending messages leaves the earlier ones as they were.
    """

    def __init__(self, source: str, detected: Detector, trial: Render) -> None:
        self._source = source
        self._detected = detected
        self._trial = trial
        self._trials: dict[str, str] = {}

    def render(self, chat: Conversation, render: Render) -> str:
        turns = self._fit_roles(self._fit_tools(chat))
        if not any(turn.calls and turn.text for turn in turns):
            return render(turns)
        if self._takes("user text+call result"):
            turns = self._fit(turns, roles.text_before_answered_calls, "user text+call result assistant user")
            if "probe-thought" in self._shown("user call result") and not self._shows_thought_and_text:
                turns = roles.thought_into_text(turns)
            return render(turns)
        if self._call_opening:
            return _with_text_inserted(turns, self._call_opening, render)
        return render(roles.text_before_calls(turns))

    def _fit_tools(self, chat: Conversation) -> Sequence[Turn]:
        detected = self._detected
        # Some templates with a developer role give it another meaning, and all of them take `system`.
        turns: Sequence[Turn] = [
            replace(turn, role="system") if turn.role == "developer" else turn for turn in chat.turns
        ]
        turns = self._fit(turns, roles.without_empty_answers, "user empty user")
        if any(turn.calls or turn.role == "tool" for turn in turns):
            if detected.shows_calls:
                turns = self._fit_results(turns)
            elif detected.shows_results:
                turns = rewrite.calls_as_text(turns, detected.call_format)
            else:
                turns = rewrite.results_as_text(rewrite.calls_as_text(turns, detected.call_format))
        if chat.tools and not detected.lists_tools:
            turns = rewrite.with_tools_described(turns, chat, detected.call_format)
        return turns

    def _fit_results(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        if any(before.role == "tool" and turn.role in ("system", "user") for before, turn in pairwise(turns)):
            system = not (all(map(self._takes, _LATE_SYSTEM)) and self._loop_survives("system"))
            turns = roles.notes_into_results(turns, system, reminders=not self._loop_survives("user"))
        turns = self._fit(turns, roles.with_unique_ids, "user call result result same-id result")
        if not self._detected.shows_parallel_calls:
            turns = rewrite.one_call_a_turn(turns)
        turns = self._fit(
            turns,
            partial(roles.orphan_results_as_user, by_id=False),
            "orphan user",
            "system orphan user",
            "user orphan orphan assistant user",
            "user assistant orphan orphan assistant orphan user",
        )
        turns = self._fit(
            turns,
            partial(roles.orphan_results_as_user, by_id=True),
            "user call result orphan assistant user",
            "user call result result",
        )
        as_text = partial(roles.unanswered_calls_as_text, call_format=self._detected.call_format)
        turns = self._fit(turns, as_text, "user call", "user call assistant user", "user call call result")
        return rewrite.with_short_ids(turns) if "[TOOL_CALLS]" in self._source else turns

    def _fit_roles(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        others_as_user = partial(roles.other_roles_as_user, known=self._known_roles)
        turns = self._fit(turns, others_as_user, "user assistant other user")
        turns = self._fit(turns, roles.system_as_user, "system user")
        turns = self._fit(turns, roles.one_leading_system, "system system user")
        turns = self._fit(turns, roles.late_system_as_user, *_LATE_SYSTEM)
        turns = self._fit(turns, roles.user_first, *self._first_turn_samples(turns))
        turns = self._fit(turns, roles.joined_users, "user user assistant user user")
        turns = self._fit(turns, roles.joined_answers, "user assistant assistant user")
        turns = self._fit(turns, roles.answer_before_user, "user call result user")
        return self._fit(turns, roles.system_into_last_user, "system user assistant")

    def _first_turn_samples(self, turns: Sequence[Turn]) -> list[str]:
        first = next((turn for turn in turns if turn.role != "system"), None)
        if first is None:
            return ["system" if turns else ""]
        start = "call result assistant" if first.calls else "assistant"
        start += " user" if any(turn.role == "user" for turn in turns) else ""
        return [start, f"system {start}"]

    @cached_property
    def _known_roles(self) -> set[str]:
        """The usual roles, and any that the template compares a role with, such as `ipython`."""
        tests = re.findall(r"role\W{0,8}(?:==|in\b)([^%}]*)", self._source)
        named = {word for test in tests for word in re.findall(r"""['"](\w+)['"]""", test)}
        return named | {"system", "user", "assistant", "tool"}

    def _fit(self, turns: Sequence[Turn], change: Rewrite, *samples: str) -> Sequence[Turn]:
        changed = change(turns)
        return turns if changed == turns or all(map(self._takes, samples)) else changed

    def _shown(self, words: str) -> str:
        if words not in self._trials:
            self._trials[words] = self._trial(_sample(words))
        return self._trials[words]

    def _takes(self, words: str) -> bool:
        # Some templates list the tools again in each system message.
        listings = [self._shown(each).count("probe-description") for each in (words, "user")]
        return _shows(_sample(words), self._shown(words)) and listings[0] <= max(listings[1], 1)

    def _loop_survives(self, role: str) -> bool:
        """Whether a message after a tool's result leaves the prompt before it alone, thoughts included."""
        loop = "user call result"
        before, after = (self._shown(words).partition("probe-2-")[0] for words in (loop, f"{loop} {role}"))
        return before == after and self._takes(f"{loop} {role} call result")

    @property
    def _shows_thought_and_text(self) -> bool:
        return "probe-thought" in self._shown("user text+call result")

    @cached_property
    def _call_opening(self) -> str:
        """What the template writes before the first call's name, if text can be put in front of that."""
        trigger = self._detected.call_format.trigger
        before_name = self._shown("user call result").partition("probe-0-")[2].partition("probe_tool")[0]
        if not trigger or trigger not in before_name or self._detected.call_format.after_text:
            return ""
        opening = before_name[before_name.rindex(trigger) :]
        turns = _sample("user text+call result text+call result")
        return opening if _shows(turns, _with_text_inserted(turns, opening, self._trial)) else ""


def _with_text_inserted(turns: Sequence[Turn], opening: str, render: Render) -> str:
    """Put the text beside a call where the model wrote it, for a template that drops or moves it.

    A mark in the first call's name shows where that is.
    """
    texts: dict[str, str] = {}
    marked = []
    for turn in turns:
        if turn.calls and turn.text:
            mark = f"{ESCAPE}t{len(texts)};"
            texts[mark] = turn.text
            first, *others = turn.calls
            turn = replace(turn, parts=(), calls=(replace(first, name=mark + first.name), *others))
        marked.append(turn)
    place = re.compile(f"{re.escape(opening)}({_TEXT_MARK.pattern})")
    return _TEXT_MARK.sub("", place.sub(lambda found: texts.pop(found[1], "") + opening, render(marked)))
