"""A request's messages and tools as escaped plain data, and rewrites for templates that lack a feature."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final

from backends.prompt.contract import Picture
from backends.prompt.escape import Escaper, picture_placeholder
from backends.prompt.formats import CallFormat
from backends.prompt.refusals import json_object, strict_json
from backends.prompt.thinking import HARMONY_THINKING, Thinking
from backends.protocol import worker_pb2 as pb

SYSTEM_ROLES: Final = ("system", "developer")
_ROLES: Final = (*SYSTEM_ROLES, "user", "assistant", "tool")


@dataclass(frozen=True, slots=True)
class Call:
    id: str
    name: str
    arguments: dict[str, Any]
    arguments_json: str


@dataclass(frozen=True, slots=True)
class Turn:
    role: str
    # Texts, and the indexes of pictures.
    parts: tuple[str | int, ...] = ()
    name: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""

    @property
    def text(self) -> str:
        """The parts as one string, with a newline between neighbouring texts."""
        pieces = []
        for index, part in enumerate(self.parts):
            if isinstance(part, int):
                pieces.append(picture_placeholder(part))
            else:
                pieces.append("\n" + part if index and isinstance(self.parts[index - 1], str) else part)
        return "".join(pieces)


@dataclass(frozen=True, slots=True)
class Conversation:
    """Everything that a template is given. Every string in it is escaped."""

    turns: Sequence[Turn]
    # Each has a name, a description and parameters.
    tools: Sequence[dict[str, Any]] = ()
    must_call: bool = False
    constrained: bool = False
    add_generation_prompt: bool = True
    think: bool | None = None
    reasoning_effort: str = ""
    # Replaces the config's `.SystemPrompt` in Go templates.
    system_prompt: str = ""
    variables: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)


def read_turns(
    messages: Sequence[pb.Message], escaper: Escaper, thinking: Thinking | None
) -> tuple[list[Turn], list[Picture]]:
    turns = []
    pictures: list[Picture] = []
    called: dict[str, str] = {}
    unanswered: list[Call] = []
    for position, message in enumerate(messages):
        parts: list[str | int] = []
        for part in message.parts:
            if part.HasField("image"):
                parts.append(len(pictures))
                pictures.append(Picture(part.image))
            elif thinking and message.role == "assistant":
                parts.append(_with_thought_marks(escaper.text(part.text), escaper, thinking))
            else:
                parts.append(escaper.text(part.text))
        role = "tool" if message.role == "function" else message.role
        calls = tuple(
            _call(call, f"call_{position}_{i}", escaper) for i, call in enumerate(message.tool_calls)
        )
        name, call_id = escaper.text(message.name), escaper.text(message.tool_call_id)
        if calls:
            unanswered = list(calls)
            called.update((call.id, call.name) for call in calls)
        if role == "tool":
            # Some dialects give a result only the tool's name, or only its place in line.
            call_id = call_id or next((call.id for call in unanswered if name in ("", call.name)), "")
            unanswered = [call for call in unanswered if call.id != call_id]
            name = name or called.get(call_id, "")
        role = role if role in _ROLES else escaper.text(role)
        turns.append(Turn(role, tuple(parts), name, escaper.text(message.reasoning), calls, call_id))
    return turns, pictures


def _with_thought_marks(text: str, escaper: Escaper, thinking: Thinking) -> str:
    """Some clients send a thought back inside the text, where templates look for it to cut it out."""
    if thinking is not HARMONY_THINKING:
        for mark in (thinking.open, thinking.close):
            text = text.replace(escaper.text(mark), mark, 1)
    return text


def _call(call: pb.ToolCall, default_id: str, escaper: Escaper) -> Call:
    text = call.arguments_json.strip() or "{}"
    try:
        arguments = strict_json(text)
    except ValueError:
        # A client sends back what a model wrote, even a call that was cut short.
        arguments = text
    if not isinstance(arguments, dict):
        arguments = {"arguments": arguments}
    return Call(
        escaper.text(call.id or default_id),
        escaper.text(call.name),
        escaper.data(arguments),
        escaper.text(text),
    )


def parameters_of(tool: pb.Tool) -> dict[str, Any]:
    parameters = json_object(tool.parameters_json, f"The `parameters` of the tool {tool.name!r}", "tools")
    return parameters or {"type": "object", "properties": {}}


def with_short_ids(turns: Sequence[Turn]) -> list[Turn]:
    """Mistral's templates take only ids of nine letters and digits."""

    def short(text: str) -> str:
        return text if len(text) == 9 and text.isalnum() else hashlib.sha256(text.encode()).hexdigest()[:9]

    return [
        replace(
            turn,
            calls=tuple(replace(call, id=short(call.id)) for call in turn.calls),
            call_id=short(turn.call_id) if turn.role == "tool" else "",
        )
        for turn in turns
    ]


def one_call_a_turn(turns: Sequence[Turn]) -> list[Turn]:
    """Turn parallel calls into a run of single calls, each followed by its result."""
    result: list[Turn] = []
    waiting: list[Call] = []
    for turn, following in zip(turns, [*turns[1:], None], strict=False):
        if turn.role != "tool":
            result += [Turn("assistant", calls=(call,)) for call in waiting]
            # Results may come in another order than their calls.
            calls = sorted(turn.calls, key=lambda call: not following or call.id != following.call_id)
            waiting = calls[1:]
            turn = replace(turn, calls=tuple(calls[:1]))
        elif call := next((call for call in waiting if call.id == turn.call_id), None):
            waiting.remove(call)
            result.append(Turn("assistant", calls=(call,)))
        result.append(turn)
    return result + [Turn("assistant", calls=(call,)) for call in waiting]


def calls_as_text(turns: Sequence[Turn], call_format: CallFormat) -> list[Turn]:
    def rewritten(turn: Turn) -> Turn:
        written = call_format.write([(call.name, call.arguments) for call in turn.calls])
        return replace(turn, parts=(*filter(lambda part: part != "", turn.parts), written), calls=())

    return [rewritten(turn) if turn.calls else turn for turn in turns]


def result_as_user(turn: Turn) -> Turn:
    return Turn("user", (f"Result of {turn.name or 'the tool call'}:", *turn.parts))


def results_as_text(turns: Sequence[Turn]) -> list[Turn]:
    """Make tool results part of a user turn, keeping the roles alternating."""
    result: list[Turn] = []
    joinable = False
    for turn in turns:
        is_result = turn.role == "tool"
        if is_result:
            turn = result_as_user(turn)
        if result and result[-1].role == turn.role == "user" and (is_result or joinable):
            result[-1] = replace(result[-1], parts=(*result[-1].parts, "", *turn.parts))
        else:
            result.append(turn)
        joinable = is_result
    return result


def with_tools_described(turns: Sequence[Turn], chat: Conversation, call_format: CallFormat) -> list[Turn]:
    """Tell the model about the tools, for a template that would not."""
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in chat.tools)
    example = call_format.write([("TOOL_NAME", {"PARAMETER": "VALUE"})])
    otherwise = (
        "You must call a tool now." if chat.must_call else "If no tool is needed, answer in plain text."
    )
    text = f"You can call these tools:\n{listing}\n\nTo call one, reply with only:\n{example}\n{otherwise}"
    if turns and turns[0].role in SYSTEM_ROLES:
        return [replace(turns[0], parts=(*turns[0].parts, "", text)), *turns[1:]]
    return [Turn("system", (text,)), *turns]
