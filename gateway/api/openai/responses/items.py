"""The items of a response's input, and their translation to messages."""

from dataclasses import dataclass, field
from typing import Final, Literal

from pydantic import Field
from pydantic_core import from_json

from backends.protocol import worker_pb2 as pb
from gateway.api.common.attachments import Attachments
from gateway.api.common.fields import missing
from gateway.api.common.foreign import Foreign, as_given, readable
from gateway.api.common.tools import loaded_tool_text, past_call
from gateway.api.common.wire import Json
from gateway.api.http.body import Body
from gateway.api.openai.custom_tools import past_custom_call
from gateway.api.openai.responses.built_in import BUILT_IN
from gateway.api.openai.responses.content import Content, Contents, to_parts
from gateway.api.openai.responses.store import Stored
from gateway.api.openai.responses.tools import Identity, Toolbox, Tools

# Where a call that the vendor ran keeps its result.
_RESULT_FIELDS: Final = ("results", "outputs", "output", "result", "error")
# Where an item that is neither a call nor a result may have something to say.
_TEXT_FIELDS: Final = ("content", "text", "summary", "current_time")


class Item(Body):
    type: Literal[
        "message",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "additional_tools",
        "tool_search_output",
        "reasoning",
        "item_reference",
    ] = "message"
    id: str = ""
    status: str = ""
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Contents | None = None
    summary: Contents = Field([])
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = ""
    input: str = ""
    output: Contents | None = None
    tools: Tools = Field([])
    execution: str = ""

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}


@dataclass(frozen=True)
class History:
    """Appends items to a chat."""

    chat: pb.Chat
    toolbox: Toolbox
    attachments: Attachments
    # The items that brought tools, which a later turn needs too.
    tool_items: list[Json] = field(default_factory=list)

    def resume(self, earlier: Stored) -> None:
        self.chat.MergeFromString(earlier.conversation)
        for item in from_json(earlier.tool_items):
            self._add_tools(Item.model_validate(item), "previous_response_id")
        for name in earlier.ignored:
            self.attachments.ignore(name)

    def add(self, item: Item | Foreign, path: str) -> None:
        if isinstance(item, Foreign):
            self._add_foreign(item, path)
        elif item.type == "reasoning":
            contents = item.content or item.summary
            # A vendor's encrypted thought would leave an empty turn.
            if thoughts := "".join(part.text or "" for part in contents if isinstance(part, Content)):
                self.chat.messages.add(role="assistant", reasoning=thoughts)
        elif item.type in ("function_call", "custom_tool_call"):
            self._add_call(item, path)
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            parts = to_parts(item.output, self.attachments, f"{path}.output")
            self.chat.messages.add(role="tool", tool_call_id=item.call_id, parts=parts)
        elif item.type == "tool_search_output":
            found = "\n\n".join(map(loaded_tool_text, self._add_tools(item, path)))
            self._add_result(item.call_id, found or "No tool was found.")
        elif item.type == "additional_tools":
            self._add_tools(item, path)
        elif item.role is None:
            raise missing(f"{path}.role")
        else:
            is_reply = item.role == "assistant"
            message = self._assistant_turn() if is_reply else self.chat.messages.add(role=item.role)
            message.parts.extend(to_parts(item.content, self.attachments, f"{path}.content"))

    def _add_tools(self, item: Item, path: str) -> list[pb.Tool]:
        self.tool_items.append({"type": item.type, "tools": as_given(item.tools)})
        return self.toolbox.add(item.tools, f"{path}.tools", found=item.type == "tool_search_output")

    def _add_call(self, item: Item, path: str) -> None:
        if not item.name:
            raise missing(f"{path}.name")
        is_custom = item.type == "custom_tool_call"
        name = self.toolbox.name_of(
            Identity("custom" if is_custom else "function", item.name, item.namespace)
        )
        if is_custom:
            call = past_custom_call(item.call_id, name, item.input)
        else:
            call = past_call(item.call_id, name, item.arguments)
        self._assistant_turn().tool_calls.append(call)

    def _add_foreign(self, item: Foreign, path: str) -> None:
        """OpenAI names a tool's items `X_call` and `X_call_output`, so new tools fit here too."""
        call_id = item.string("call_id") or item.string("id")
        if item.type.endswith("_call") or item.type == "program":
            self._add_foreign_call(item, call_id, path)
        elif item.type.endswith("_output") and call_id:
            self._add_result(call_id, self._result(item, path))
        elif text := self._readable(item, _TEXT_FIELDS, path):
            self.chat.messages.add(role="user", parts=[pb.Part(text=f"[{item.type}]\n{text}")])
        else:
            self.attachments.ignore(item.label(path))

    def _add_foreign_call(self, item: Foreign, call_id: str, path: str) -> None:
        tool = item.type.removesuffix("_call")
        if tool in BUILT_IN:
            name, arguments = (
                self.toolbox.name_of(Identity(tool, tool)),
                BUILT_IN[tool].arguments(item.fields),
            )
        else:
            name, arguments = (
                item.string("name") or tool,
                item.without("status", "fingerprint", *_RESULT_FIELDS),
            )
        self._assistant_turn().tool_calls.append(
            past_call(call_id, name, item.string("arguments") or arguments)
        )
        # With no call id, no other item can answer it: the vendor ran it.
        if not item.string("call_id") and tool not in BUILT_IN:
            self._add_result(call_id, self._result(item, path))

    def _result(self, item: Foreign, path: str) -> str:
        if item.type == "image_generation_call":
            return self.attachments.omit("A picture", item.label(path)).text
        return self._readable(item, _RESULT_FIELDS, path) or item.string("status")

    def _readable(self, item: Foreign, fields: tuple[str, ...], path: str) -> str:
        return readable([item.fields.get(name) for name in fields], self.attachments, item.label(path))

    def _add_result(self, call_id: str, text: str) -> None:
        self.chat.messages.add(role="tool", tool_call_id=call_id, parts=[pb.Part(text=text)])

    def _assistant_turn(self) -> pb.Message:
        """Reasoning, text and calls are separate items here, but one message in a chat template."""
        if self.chat.messages and self.chat.messages[-1].role == "assistant":
            return self.chat.messages[-1]
        return self.chat.messages.add(role="assistant")
