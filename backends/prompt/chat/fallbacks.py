"""Takes out of a chat the variables and pictures that its template refuses, so that the chat can go on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Final

from backends.errors import WorkerError
from backends.prompt.chat.turns import Conversation, Turn
from backends.prompt.escape import PICTURE

Render = Callable[[Conversation], str]

_SAMPLE: Final = (Turn("user", ("probe-question",)),)
_NOTE: Final = "[A picture was left out here.]"


def _trial(render: Render, chat: Conversation) -> str | None:
    try:
        return render(chat)
    except WorkerError:
        return None


def without_refused_variables(chat: Conversation, render: Render, ignored: list[str]) -> Conversation:
    """A template may know other values than the client does, as with the levels of `reasoning_effort`."""

    def takes(settings: Conversation) -> bool:
        return _trial(render, replace(settings, turns=_SAMPLE, tools=())) is not None

    kept = replace(chat, think=None, reasoning_effort="", variables={})
    if kept == chat or takes(chat) or not takes(kept):
        return chat

    def additions() -> Iterator[tuple[str, Conversation]]:
        yield "think", replace(kept, think=chat.think)
        yield "reasoning_effort", replace(kept, reasoning_effort=chat.reasoning_effort)
        for key, value in chat.variables.items():
            yield f"chat_template_kwargs.{key}", replace(kept, variables=kept.variables | {key: value})

    for name, more in additions():
        if takes(more):
            kept = more
        else:
            ignored.append(name)
    return kept


def shows_pictures(turns: Sequence[Turn], text: str) -> bool:
    return len(set(PICTURE.findall(text))) >= sum(len(_pictures(turn)) for turn in turns)


def with_pictures_placed(chat: Conversation, render: Render, ignored: list[str]) -> list[Turn]:
    """Where a template shows no pictures, a tool's go to a user's turn, and any others become notes."""
    turns = list(chat.turns)
    for role in sorted({turn.role for turn in turns if _pictures(turn)} - {"user"}):
        # Each role is tried by itself, since some templates write the same mark for every picture.
        alone = [turn if turn.role == role else _noted(turn, _NOTE) for turn in turns]
        if shows_pictures(alone, _trial(render, replace(chat, turns=alone)) or ""):
            continue
        if role == "tool":
            turns = list(_pictures_after_results(turns))
        else:
            turns = [_noted(turn, _NOTE) if turn.role == role else turn for turn in turns]
            ignored.append(f"messages[role={role}].content[type=image]")
    return turns


def _pictures(turn: Turn) -> list[int]:
    return [part for part in turn.parts if isinstance(part, int)]


def _noted(turn: Turn, note: str) -> Turn:
    return replace(turn, parts=tuple(note if isinstance(part, int) else part for part in turn.parts))


def _pictures_after_results(turns: Sequence[Turn]) -> Iterator[Turn]:
    """They follow the last of a run of results, which nothing may come between."""
    for role, group in groupby(turns, lambda turn: turn.role):
        run = list(group)
        if role == "tool" and (pictures := [index for turn in run for index in _pictures(turn)]):
            yield from (_noted(turn, "[The picture follows.]") for turn in run)
            yield Turn("user", tuple(pictures))
        else:
            yield from run
