"""The content blocks of a request, and their translation to messages."""

from itertools import groupby
from typing import Annotated, Any, Final, Literal

from pydantic import Field

from backends.protocol import worker_pb2 as pb
from gateway.api.common.attachments import Attachments
from gateway.api.common.fields import MAX_PARTS, OR_TEXT, invalid, missing
from gateway.api.common.foreign import Foreign, OrForeign, by_type, readable
from gateway.api.common.tools import past_call
from gateway.api.http.body import Body

# Blocks are separate paragraphs, but a chat template joins its parts with nothing between them.
_BETWEEN_BLOCKS: Final = "\n\n"
# Where a block of another type, such as `search_result`, may have something to say.
_TEXT_FIELDS: Final = ("title", "source", "text", "content", "tabs", "state_changes")
# Chat templates have no flag for this, so the model is told in words.
_FAILED: Final = "The tool failed."

# The turns that have thinking blocks, each with their texts.
Thoughts = list[tuple[pb.Message, list[str]]]


class Source(Body):
    type: Literal["base64", "url", "text", "content"]
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: "Blocks" = Field([])


class ContentBlock(Body):
    type: Literal[
        "text",
        "image",
        "document",
        "tool_use",
        "tool_result",
        "tool_reference",
        "thinking",
        "redacted_thinking",
    ]
    text: str | None = None
    source: OrForeign[Source] | None = None
    title: str = ""
    context: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field({})
    tool_use_id: str = ""
    tool_name: str = ""
    content: "Blocks" = Field([])
    is_error: bool = False
    thinking: str = ""
    signature: str = ""

    def part(self, attachments: Attachments, path: str) -> pb.Part:
        if self.type == "text":
            if self.text is None:
                raise missing(f"{path}.text")
            return pb.Part(text=self.text)
        if self.type == "tool_reference":
            return pb.Part(text=self.tool_name)
        if self.type not in ("image", "document"):
            raise invalid(
                f"A {self.type} block cannot stand at {path}", "Move or remove it", param=f"{path}.type"
            )
        source, label, path = self.source, by_type(path, self.type), f"{path}.source"
        if source is None:
            raise missing(path)
        if isinstance(source, Foreign):
            return attachments.omit("A picture" if self.type == "image" else "A document", label)
        if self.type == "document":
            if source.type == "text":
                return pb.Part(text=source.data)
            return attachments.from_file("", source.data, label)
        if source.type == "url":
            return attachments.from_url(source.url, f"{path}.url")
        return attachments.from_base64(source.data, f"{path}.data")


Blocks = Annotated[list[OrForeign[ContentBlock]], Field(max_length=MAX_PARTS, fail_fast=True), OR_TEXT]


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Blocks

    def add_to(self, chat: pb.Chat, thoughts: Thoughts, attachments: Attachments, path: str) -> None:
        """Tool results become messages of their own, ahead of whatever else the user says."""
        others: list[tuple[ContentBlock | Foreign, str]] = []
        for index, block in enumerate(self.content):
            if isinstance(block, ContentBlock) and block.type == "tool_result" and self.role == "user":
                chat.messages.append(_tool_result(block, attachments, f"{path}.content[{index}]"))
            else:
                others.append((block, f"{path}.content[{index}]"))
        if not self.content:
            self._turn(chat)
        for block, where in others:
            if isinstance(block, Foreign):
                self._add_foreign(chat, block, attachments, where)
            elif self.role == "assistant" and block.type in ("thinking", "redacted_thinking"):
                turn = self._turn(chat)
                if not thoughts or thoughts[-1][0] is not turn:
                    thoughts.append((turn, []))
                thoughts[-1][1].append(block.thinking)
            elif self.role == "assistant" and block.type == "tool_use":
                if not block.name:
                    raise missing(f"{where}.name")
                self._turn(chat).tool_calls.append(past_call(block.id, block.name, block.input))
            else:
                add_block(self._turn(chat), block, attachments, where)

    def _turn(self, chat: pb.Chat) -> pb.Message:
        """Consecutive messages of one role are one turn."""
        same_turn = chat.messages and chat.messages[-1].role == self.role
        return chat.messages[-1] if same_turn else chat.messages.add(role=self.role)

    def _add_foreign(self, chat: pb.Chat, block: Foreign, attachments: Attachments, path: str) -> None:
        """The tools that Anthropic ran become calls and results like any other."""
        if block.type.endswith("_tool_use") and self.role == "assistant":
            given = block.fields.get("input")
            name, arguments = block.string("name") or block.type, given if isinstance(given, dict) else {}
            self._turn(chat).tool_calls.append(past_call(block.string("id"), name, arguments))
        elif block.type.endswith("_tool_result"):
            result = chat.messages.add(role="tool", tool_call_id=block.string("tool_use_id"))
            if block.fields.get("is_error"):
                result.parts.add(text=_FAILED)
            result.parts.add(text=readable(block.fields.get("content"), attachments, block.label(path)))
        elif block.type == "compaction" and (summary := block.string("content")):
            # The summary takes the place of all that came before it, except the system prompt.
            del chat.messages[1 if chat.messages and chat.messages[0].role == "system" else 0 :]
            chat.messages.add(role="user").parts.add(text=f"A summary of the conversation so far:\n{summary}")
        else:
            add_block(self._turn(chat), block, attachments, path)


def add_block(
    message: pb.Message, block: ContentBlock | Foreign, attachments: Attachments, path: str
) -> None:
    if isinstance(block, Foreign):
        fields = {name: block.fields.get(name) for name in _TEXT_FIELDS}
        if text := readable(fields, attachments, block.label(path)):
            message.parts.add(text=text)
        else:
            attachments.ignore(block.label(path))
        return
    if block.type == "document":
        for text in filter(None, (block.title, block.context)):
            message.parts.add(text=text)
    if isinstance(block.source, Source) and block.source.type == "content":
        for index, inner in enumerate(block.source.content):
            add_block(message, inner, attachments, f"{path}.source.content[{index}]")
    else:
        message.parts.append(block.part(attachments, path))


def join_blocks(chat: pb.Chat, thoughts: Thoughts) -> None:
    """Join each turn's texts once, at the end. A message keeps every value that a field has ever had."""
    for message, texts in thoughts:
        message.reasoning = "".join(texts)
    for message in (message for message in chat.messages if len(message.parts) > 1):
        parts: list[pb.Part] = []
        for is_text, run in groupby(message.parts, key=lambda part: bool(part.text)):
            alike = list(run)
            parts += [pb.Part(text=_BETWEEN_BLOCKS.join(part.text for part in alike))] if is_text else alike
        del message.parts[:]
        message.parts.extend(parts)


def _tool_result(result: ContentBlock, attachments: Attachments, path: str) -> pb.Message:
    message = pb.Message(role="tool", tool_call_id=result.tool_use_id)
    if result.is_error:
        message.parts.add(text=_FAILED)
    for index, block in enumerate(result.content):
        add_block(message, block, attachments, f"{path}.content[{index}]")
    return message
