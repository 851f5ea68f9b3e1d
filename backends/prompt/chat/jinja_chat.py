"""Renders chats with a Jinja template, and makes up for what trial renderings show that it cannot do."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Final, Protocol

from backends.errors import WorkerError
from backends.prompt.budget import MAX_TRIAL_CHARS, TRIAL_TIMEOUT_S
from backends.prompt.chat.detection import Detector
from backends.prompt.chat.fitting import RoleFitter
from backends.prompt.chat.turns import Conversation, Turn
from backends.prompt.escape import picture_placeholder
from backends.prompt.formats import CallFormat
from backends.prompt.thinking import AnswerMarks, Thinking

_ASK: Final = Turn("user", ("probe-question",))
_TOOL: Final = {
    "name": "probe_tool",
    "description": "probe-description",
    "parameters": {
        "type": "object",
        "properties": {"probe_key": {"type": "string", "description": "A word"}},
        "required": ["probe_key"],
    },
}


class ChatTemplate(Protocol):
    """A Jinja template, or one of another kind that takes the same variables."""

    source: str
    variables: set[str]

    def render(self, variables: Mapping[str, Any], /, timeout_s: float = ...) -> str: ...


class JinjaChat:
    """Each trial runs once, when a request first depends on it."""

    def __init__(self, template: ChatTemplate, token_texts: Mapping[str, str]) -> None:
        self.source = template.source
        self._template = template
        self._token_texts = token_texts
        self.detected = Detector(self.source, self._trial)
        # A template may treat roles differently when it lists tools.
        self._fitters = {
            tools: RoleFitter(self.source, self.detected, partial(self._role_trial, tools))
            for tools in (False, True)
        }

    def reads(self, variable: str) -> bool:
        return variable in self._template.variables

    def render(self, chat: Conversation) -> str:
        with_tools = bool(chat.tools) and self.detected.lists_tools
        return self._fitters[with_tools].render(chat, partial(self._render_fitted, chat))

    def _render_fitted(self, chat: Conversation, turns: Sequence[Turn]) -> str:
        turns = self.detected.with_strings_escaped(turns) if any(turn.calls for turn in turns) else turns
        native_tools = chat.tools if chat.tools and self.detected.lists_tools else ()
        if native_tools and self._needs_additional_properties:
            native_tools = _with_additional_properties(list(native_tools))
        as_json = any(turn.calls for turn in turns) and self.detected.arguments_as_json
        chat = replace(chat, turns=turns, tools=native_tools)
        text = self._template.render(self._variables(chat, self._wants_parts, as_json))
        pictures = [part for turn in turns for part in turn.parts if isinstance(part, int)]
        if pictures and self._picture_text:
            for index in pictures:
                text = text.replace(self._picture_text, picture_placeholder(index), 1)
        return text

    @property
    def call_format(self) -> CallFormat:
        return self.detected.call_format

    @property
    def has_native_calls(self) -> bool:
        return self.detected.native_format is not None

    @property
    def thinking(self) -> Thinking | None:
        return self.detected.thinking

    @property
    def answer_marks(self) -> AnswerMarks:
        return self.detected.answer_marks

    def _variables(
        self, chat: Conversation, as_parts: bool, as_json: bool = False, image_parts: bool = False
    ) -> dict[str, Any]:
        image_parts = image_parts or (as_parts and _has_picture(chat.turns) and bool(self._picture_text))
        messages = [_message(turn, as_parts, as_json, image_parts) for turn in chat.turns]
        variables = {
            **chat.variables,
            **self._token_texts,
            "messages": messages,
            "add_generation_prompt": chat.add_generation_prompt,
        }
        if (
            any(turn.role == "assistant" and not turn.reasoning for turn in chat.turns)
            and self._needs_reasoning
        ):
            for message in messages:
                message.setdefault("reasoning_content", "")
        if chat.tools:
            variables["tools"] = [{"type": "function", "function": tool} for tool in chat.tools]
            if self.reads("functions") and not self.reads("tools"):
                variables["functions"] = json.dumps(chat.tools, ensure_ascii=False, indent=4)
        if chat.think is not None:
            variables.update(enable_thinking=chat.think, thinking=chat.think)
        if chat.reasoning_effort:
            variables["reasoning_effort"] = chat.reasoning_effort
        return variables

    def _trial(
        self, turns: Sequence[Turn], tools: bool = False, think: bool | None = None, **options: bool
    ) -> str:
        if "as_parts" not in options:
            options["as_parts"] = self._wants_parts
        chat = Conversation(turns, [_TOOL] if tools else (), think=think)
        try:
            text = self._template.render(self._variables(chat, **options), TRIAL_TIMEOUT_S)
        except WorkerError:
            return ""
        return text if len(text) <= MAX_TRIAL_CHARS else ""

    def _role_trial(self, tools: bool, turns: Sequence[Turn]) -> str:
        as_json = any(turn.calls for turn in turns) and self.detected.arguments_as_json
        return self._trial(turns, tools, think=True, as_json=as_json)

    @cached_property
    def _wants_parts(self) -> bool:
        return not any(
            "probe-question" in self._trial([_ASK], tools, as_parts=False) for tools in (False, True)
        )

    @cached_property
    def _needs_reasoning(self) -> bool:
        """Whether it refuses an answer that has no `reasoning_content`, even an empty one."""
        plain = [{"role": role, "content": "probe"} for role in ("user", "assistant", "user")]
        try:
            self._template.render({**self._token_texts, "messages": plain}, TRIAL_TIMEOUT_S)
        except WorkerError as error:
            return "reasoning_content" in error.cause
        return False

    @cached_property
    def _needs_additional_properties(self) -> bool:
        """Whether it fails to list a tool with an object that leaves this keyword out."""
        tool = {**_TOOL, "parameters": {"properties": {"key": {"type": "object"}}}}
        try:
            self._template.render(
                self._variables(Conversation([_ASK], [tool]), self._wants_parts), TRIAL_TIMEOUT_S
            )
        except WorkerError as error:
            return "additionalProperties" in error.cause
        return False

    @cached_property
    def _picture_text(self) -> str:
        """What the template writes for a picture, where it takes only lists of parts."""
        if not self._wants_parts:
            return ""
        shown = self._trial([Turn("user", ("probe-before", 0, "probe-after"))], image_parts=True)
        between = shown.partition("probe-before")[2].partition("probe-after")[0].strip()
        return between if between.startswith(("<", "[")) else ""


def _with_additional_properties(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_additional_properties(item) for item in value]
    if not isinstance(value, dict):
        return value
    default: dict[str, Any] = {"additionalProperties": {}} if value.get("type") == "object" else {}
    return default | {key: _with_additional_properties(item) for key, item in value.items()}


def _has_picture(turns: Sequence[Turn]) -> bool:
    return any(isinstance(part, int) for turn in turns for part in turn.parts)


def _message(turn: Turn, as_parts: bool, as_json: bool, image_parts: bool) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role, "content": turn.text}
    if image_parts and turn.parts:
        message["content"] = [
            {"type": "image"} if isinstance(part, int) else {"type": "text", "text": part}
            for part in turn.parts
        ]
    elif as_parts:
        message["content"] = [{"type": "text", "text": turn.text}]
    if turn.name:
        message["name"] = turn.name
    if turn.call_id:
        message["tool_call_id"] = turn.call_id
    if turn.reasoning:
        message["reasoning_content"] = message["reasoning"] = turn.reasoning
        # Harmony's name for it, which that template refuses beside both text and a call.
        if not (turn.calls and turn.text):
            message["thinking"] = turn.reasoning
    if turn.calls:
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": call.arguments_json if as_json else call.arguments,
                },
            }
            for call in turn.calls
        ]
    return message
