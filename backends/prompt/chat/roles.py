"""Rewrites for orders of roles that some templates refuse or drop. Each keeps every text, and its place."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Final

from backends.prompt.chat.turns import Turn, calls_as_text, result_as_user
from backends.prompt.escape import restore
from backends.prompt.formats import CallFormat

_REMINDER: Final = re.compile(r"\s*<system-reminder>.*</system-reminder>\s*", re.DOTALL)
# Strict templates refuse an empty answer, and a model would learn from one to say nothing.
_ACKNOWLEDGEMENT: Final = Turn("assistant", ("Understood.",))


def _joined(turns: Sequence[Turn], into: Turn) -> Turn:
    """One turn with the role of `into`, and a paragraph for each of `turns`."""
    parts = tuple(part for turn in turns if turn.text for part in ("", *turn.parts))[1:]
    reasoning = "\n\n".join(turn.reasoning for turn in turns if turn.reasoning)
    return replace(into, parts=parts, reasoning=reasoning, calls=turns[-1].calls)


def _merged(turns: Sequence[Turn], joins: Callable[[Turn, Turn, Turn], bool]) -> list[Turn]:
    """`joins` is given the first and the last turn of a run, and the turn that may join them."""
    runs: list[list[Turn]] = []
    for turn in turns:
        if runs and joins(runs[-1][0], runs[-1][-1], turn):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return [_joined(run, run[0]) if len(run) > 1 else run[0] for run in runs]


def _leading_system(turns: Sequence[Turn]) -> int:
    return next((index for index, turn in enumerate(turns) if turn.role != "system"), len(turns))


def other_roles_as_user(turns: Sequence[Turn], known: Collection[str]) -> list[Turn]:
    return [turn if turn.role in known else Turn("user", (f"{turn.role}:", *turn.parts)) for turn in turns]


def without_empty_answers(turns: Sequence[Turn]) -> list[Turn]:
    return [turn for turn in turns if turn.role != "assistant" or turn.text or turn.calls]


def notes_into_results(turns: Sequence[Turn], system: bool, reminders: bool) -> list[Turn]:
    """Add an agent's notes to the result before them, since a user's turn would end the tool loop."""

    def is_note(turn: Turn) -> bool:
        if turn.role == "user":
            return reminders and _REMINDER.fullmatch(restore(turn.text)) is not None
        return system and turn.role == "system"

    return _merged(turns, lambda first, _, turn: first.role == "tool" and is_note(turn))


def with_unique_ids(turns: Sequence[Turn]) -> list[Turn]:
    """Some clients number the calls of each turn from zero, and a template may show an id's result once."""
    result = []
    seen: set[str] = set()
    renamed: dict[str, str] = {}
    for index, turn in enumerate(turns):
        if turn.calls:
            renamed = {call.id: f"{call.id}_{index}" for call in turn.calls if call.id in seen}
            seen.update(call.id for call in turn.calls)
        if renamed:
            calls = tuple(replace(call, id=renamed.get(call.id, call.id)) for call in turn.calls)
            turn = replace(turn, calls=calls, call_id=renamed.get(turn.call_id, turn.call_id))
        result.append(turn)
    return result


def unanswered_calls_as_text(turns: Sequence[Turn], call_format: CallFormat) -> list[Turn]:
    return [
        turn if following and following.role == "tool" else calls_as_text([turn], call_format)[0]
        for turn, following in zip(turns, [*turns[1:], None], strict=False)
    ]


def orphan_results_as_user(turns: Sequence[Turn], by_id: bool) -> list[Turn]:
    """An orphan does not follow a call or, with `by_id`, is not the first result with that call's id."""
    result = []
    waiting: set[str] = set()
    for turn in turns:
        if turn.role != "tool":
            waiting = {call.id for call in turn.calls}
        elif not waiting or (by_id and turn.call_id not in waiting):
            turn, waiting = result_as_user(turn), set()
        elif by_id:
            waiting.remove(turn.call_id)
        result.append(turn)
    return result


def one_leading_system(turns: Sequence[Turn]) -> list[Turn]:
    count = _leading_system(turns)
    return [_joined(turns[:count], turns[0]), *turns[count:]] if count > 1 else list(turns)


def system_as_user(turns: Sequence[Turn]) -> list[Turn]:
    """Start the user's turn that directly follows, or else end the one before, or else make one."""
    turns = _merged(turns, lambda first, _, turn: first.role == turn.role == "system")
    result: list[Turn] = []
    for index, turn in enumerate(turns):
        if turn.role == "user" and index and turns[index - 1].role == "system":
            result.append(_joined([turns[index - 1], turn], turn))
        elif turn.role != "system":
            result.append(turn)
        elif index + 1 == len(turns) or turns[index + 1].role != "user":
            if result and result[-1].role == "user":
                result[-1] = _joined([result[-1], turn], result[-1])
            else:
                result.append(Turn("user", turn.parts))
    return result


def late_system_as_user(turns: Sequence[Turn]) -> list[Turn]:
    count = _leading_system(turns)
    return [*turns[:count], *system_as_user(turns[count:])]


def system_into_last_user(turns: Sequence[Turn]) -> list[Turn]:
    """Mistral Nemo's template puts it there itself, but only while that turn is the last of the chat."""
    users = [index for index, turn in enumerate(turns) if turn.role == "user"]
    if not users or turns[0].role != "system" or turns[-1].role == "user":
        return list(turns)
    last = users[-1]
    return [*turns[1:last], _joined([turns[0], turns[last]], turns[last]), *turns[last + 1 :]]


def user_first(turns: Sequence[Turn]) -> list[Turn]:
    count = _leading_system(turns)
    if count < len(turns) and turns[count].role == "user":
        return list(turns)
    return [*turns[:count], Turn("user"), *turns[count:]]


def joined_users(turns: Sequence[Turn]) -> list[Turn]:
    return _merged(turns, lambda first, _, turn: first.role == turn.role == "user")


def joined_answers(turns: Sequence[Turn]) -> list[Turn]:
    return _merged(turns, lambda _, last, turn: last.role == turn.role == "assistant" and not last.calls)


def answer_before_user(turns: Sequence[Turn]) -> list[Turn]:
    """Strict templates count neither a call nor its result as the assistant's answer."""
    result = list(turns[:1])
    for before, turn in pairwise(turns):
        if turn.role == "user" and (before.role == "tool" or before.calls):
            result.append(_ACKNOWLEDGEMENT)
        result.append(turn)
    return result


def text_before_calls(turns: Sequence[Turn], end: int | None = None) -> list[Turn]:
    """Give the text beside a call a turn of its own, in the turns up to `end`."""
    result = []
    for turn in turns[:end]:
        if turn.calls and turn.text:
            result += [replace(turn, calls=()), Turn("assistant", calls=turn.calls)]
        else:
            result.append(turn)
    return [*result, *turns[len(turns) if end is None else end :]]


def text_before_answered_calls(turns: Sequence[Turn]) -> list[Turn]:
    """Harmony's template takes such text for a thought, which it drops once an answer follows."""
    answers = [index for index, turn in enumerate(turns) if turn.role == "assistant" and not turn.calls]
    return text_before_calls(turns, max(answers, default=0))


def thought_into_text(turns: Sequence[Turn]) -> list[Turn]:
    """Harmony's template shows only one of the two beside a call."""
    return [
        replace(turn, parts=(turn.reasoning, "", *turn.parts), reasoning="")
        if turn.calls and turn.text and turn.reasoning
        else turn
        for turn in turns
    ]
