"""Renders chats and completions with a config's Go templates, in LocalAI's steps and with its variables."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Final

from backends.errors import WorkerError
from backends.prompt.chat import turns as rewrite
from backends.prompt.chat.turns import Call, Conversation, Turn
from backends.prompt.escape import MEDIA_MARKER, picture_placeholder
from backends.prompt.formats import BARE_JSON, FUNCTION_TAG, HARMONY, HERMES, CallFormat
from backends.prompt.function_keys import FunctionKeys
from backends.prompt.gotemplate import GoTemplate
from backends.prompt.gotemplate.values import Struct, from_json, to_json
from backends.prompt.thinking import AnswerMarks, is_harmony, thinking_in
from backends.protocol import worker_pb2 as pb

_VARIABLES: Final = {"reasoning_effort": ".ReasoningEffort"}


class GoChat:
    def __init__(self, prompt: pb.PromptSpec, keys: FunctionKeys) -> None:
        self._prompt = prompt
        self._templates = {key: GoTemplate(template) for key, template in prompt.templates.items()}
        self._sources = {key: template.source for key, template in prompt.templates.items()}
        self.source = "\n".join(self._sources.get(key, "") for key in ("chat", "chat_message", "function"))
        self.call_format = HARMONY if is_harmony(self.source) else _configured_format(keys)
        # A config that lists the tools in its own words also says how to call them.
        tools_template = self._sources.get("function", self._sources.get("chat", ""))
        self.has_native_calls = self.call_format is HARMONY or ".Functions" in tools_template
        self.thinking = thinking_in(self.source)
        self.answer_marks = AnswerMarks()
        self.warnings: list[str] = []
        self._set_aside_broken()
        self.warnings += [
            f"`template.{key}` in {prompt.templates[key].file} never writes `.Input`, the text to answer."
            for key in sorted(self._templates.keys() - {"chat_message", "multimodal"})
            if ".Input" not in self._sources[key]
        ]

    def _set_aside_broken(self) -> None:
        """Real galleries have templates that fail on any input. LocalAI passes over them without a word."""
        trials: list[tuple[str, str, Callable[[], str]]] = []
        if "chat_message" in self._templates and self._prompt.roles:
            trials.append(
                (
                    "chat_message",
                    "roles",
                    lambda: self._by_template([Turn("user", ("a",))], 0, Conversation(())),
                )
            )
        if {"chat", "function"} <= self._templates.keys():
            chat = Conversation((), [{"name": "a", "description": "", "parameters": {"properties": {}}}])
            trials.append(("function", "template.chat", lambda: self._outer("function", "a", chat)))
        for key, substitute, trial in trials:
            try:
                trial()
            except WorkerError as error:
                del self._templates[key]
                self.warnings.append(f"`template.{key}` fails, so `{substitute}` is used: {error.cause}.")

    def reads(self, variable: str) -> bool:
        return variable in _VARIABLES and _VARIABLES[variable] in self.source

    def wraps(self, key: str) -> bool:
        """Whether the template adds anything to its input."""
        return key in self._templates and self.complete(key, "probe", "").strip() != "probe"

    def complete(self, key: str, text: str, instruction: str) -> str:
        return self._outer(key, text, Conversation(()), instruction=instruction)

    def render(self, chat: Conversation) -> str:
        key = "function" if chat.tools and "function" in self._templates else "chat"
        turns = [replace(turn, role="system") if turn.role == "developer" else turn for turn in chat.turns]
        if chat.tools and ".Functions" not in self._sources.get(key, ""):
            turns = rewrite.with_tools_described(turns, chat, self.call_format)
        if "chat_message" in self._templates:
            if ".FunctionCall" not in self._sources["chat_message"]:
                turns = rewrite.calls_as_text(turns, self.call_format)
            pieces = [self._by_template(turns, index, chat) for index in range(len(turns))]
            has_system = False
        else:
            pieces = [self._by_role(turn) for turn in turns]
            has_system = any(turn.role == "system" and turn.text for turn in chat.turns)
        prompt = self._prompt
        separator = prompt.join_messages_by if prompt.HasField("join_messages_by") else "\n"
        return self._outer(key, separator.join(filter(None, pieces)), chat, has_system=has_system)

    def _outer(
        self, key: str, text: str, chat: Conversation, instruction: str = "", has_system: bool = False
    ) -> str:
        if key not in self._templates:
            return text
        fields = {
            "SystemPrompt": chat.system_prompt or self._prompt.system_prompt,
            "SuppressSystemPrompt": has_system,
            "Input": text,
            "Instruction": instruction,
            "Functions": [_function(tool) for tool in chat.tools],
            "MessageIndex": 0,
            "ReasoningEffort": chat.reasoning_effort,
            "Metadata": chat.metadata,
        }
        return self._templates[key].render(Struct(fields))

    def _role(self, turn: Turn) -> str:
        calling = turn.calls and "assistant_function_call" in self._prompt.roles
        return "assistant_function_call" if calling else turn.role

    def _by_template(self, turns: Sequence[Turn], index: int, chat: Conversation) -> str:
        turn, template = turns[index], self._templates["chat_message"]
        role, is_last = self._role(turn), index == len(turns) - 1

        def render(content: str, call: Any) -> str:
            fields = {
                "SystemPrompt": chat.system_prompt or self._prompt.system_prompt,
                "Role": self._prompt.roles.get(role, ""),
                "RoleName": role,
                "FunctionName": turn.name,
                "Content": content,
                "MessageIndex": index,
                "Function": chat.constrained and is_last,
                "FunctionCall": call,
                "LastMessage": is_last,
            }
            return template.render(Struct(fields))

        try:
            return render(self._content(turn), _tool_calls(turn.calls) or None)
        except WorkerError:
            if not turn.calls:
                raise
        # The template was written for the older `function_call`, which is one call and not a list.
        return "".join(
            render(
                "" if number else self._content(turn), {"name": call.name, "arguments": call.arguments_json}
            )
            for number, call in enumerate(turn.calls)
        )

    def _by_role(self, turn: Turn) -> str:
        label = self._prompt.roles.get(self._role(turn), "")
        # LocalAI once put a space after every label, and now puts none. A bare `USER:` was written for it.
        gap = " " if label.endswith(":") else ""
        lines = [label + gap + content] if (content := self._content(turn)) else []
        if turn.calls:
            lines.append(
                f"{label} {to_json(_tool_calls(turn.calls))}" if label else to_json(_tool_calls(turn.calls))
            )
        return "\n".join(lines)

    def _content(self, turn: Turn) -> str:
        """A `multimodal` template places the pictures if it writes a marker for each."""
        pictures = [part for part in turn.parts if isinstance(part, int)]
        if not pictures or "multimodal" not in self._templates:
            return turn.text
        words = replace(turn, parts=tuple(part for part in turn.parts if isinstance(part, str))).text
        images = [Struct({"ID": index}) for index in pictures]
        # The caller's words go in afterwards, so that a marker among them stays text.
        slot = picture_placeholder(max(pictures) + 1) if words else ""
        text = self._templates["multimodal"].render(
            Struct({"Text": slot, "Images": images, "Audio": [], "Video": []})
        )
        if text.count(MEDIA_MARKER) != len(pictures):
            return turn.text
        for index in pictures:
            text = text.replace(MEDIA_MARKER, picture_placeholder(index), 1)
        return text.replace(slot, words)


def _lower_tags(fields: dict[str, Any], **tags: str) -> Struct:
    return Struct(fields, {name: name.lower() for name in fields} | tags)


def _function(tool: dict[str, Any]) -> Struct:
    return _lower_tags(
        {
            "Name": tool["name"],
            "Description": tool["description"],
            "Strict": tool.get("strict", False),
            "Parameters": from_json(tool["parameters"]),
        }
    )


def _tool_calls(calls: Sequence[Call]) -> list[Struct]:
    return [
        _lower_tags(
            {
                "Index": index,
                "ID": call.id,
                "Type": "function",
                "FunctionCall": _lower_tags({"Name": call.name, "Arguments": call.arguments_json}),
            },
            FunctionCall="function",
        )
        for index, call in enumerate(calls)
    ]


def _configured_format(keys: FunctionKeys) -> CallFormat:
    """The format that a config with Go templates describes."""
    if keys.schema_type == "llama3.1":
        return FUNCTION_TAG
    row = (
        HERMES if keys.trigger == HERMES.trigger else replace(BARE_JSON, mark=keys.trigger, open=keys.prefix)
    )
    separator = "\n" if keys.parallel_new_lines else " "
    return replace(row, name_key=keys.name_key, arguments_key=keys.arguments_key, separator=separator)
