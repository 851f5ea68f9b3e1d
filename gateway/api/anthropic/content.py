"""The content blocks of a request, and their translation to messages."""

from typing import Annotated, Any, Final, Literal

from pydantic import Field

from backends.protocol import worker_pb2 as pb
from gateway.api.common.fields import MAX_PARTS, OR_TEXT, invalid, missing
from gateway.api.common.pictures import Pictures
from gateway.api.common.tools import past_call
from gateway.api.http.body import Body

# Blocks are separate paragraphs, but a chat template joins its parts with nothing between them.
_BETWEEN_BLOCKS: Final = "\n\n"


class Source(Body):
    type: Literal["base64", "url", "text"]
    media_type: str = ""
    data: str = ""
    url: str = ""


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
    source: Source | None = None
    title: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field({})
    tool_use_id: str = ""
    tool_name: str = ""
    content: "Blocks" = Field([])
    is_error: bool = False
    thinking: str = ""
    signature: str = ""

    def part(self, pictures: Pictures, path: str) -> pb.Part:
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
        path = f"{path}.source"
        if self.source is None:
            raise missing(path)
        if self.type == "document":
            if self.source.type != "text":
                raise invalid(
                    "This server reads only plain text documents", "Send the document's text", param=path
                )
            return pb.Part(text=_BETWEEN_BLOCKS.join(filter(None, (self.title, self.source.data))))
        if self.source.type == "url":
            return pictures.from_url(self.source.url, f"{path}.url")
        return pictures.from_base64(self.source.data, f"{path}.data")


Blocks = Annotated[list[ContentBlock], Field(max_length=MAX_PARTS, fail_fast=True), OR_TEXT]


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Blocks

    def add_to(self, chat: pb.Chat, pictures: Pictures, path: str) -> None:
        """Tool results become messages of their own, ahead of whatever else the user says."""
        others: list[tuple[ContentBlock, str]] = []
        for index, block in enumerate(self.content):
            if block.type == "tool_result" and self.role == "user":
                chat.messages.append(_tool_result(block, pictures, f"{path}.content[{index}]"))
            else:
                others.append((block, f"{path}.content[{index}]"))
        if self.content and not others:
            return
        # Consecutive messages of one role are one turn.
        same_turn = chat.messages and chat.messages[-1].role == self.role
        message = chat.messages[-1] if same_turn else chat.messages.add(role=self.role)
        for block, where in others:
            if self.role == "assistant" and block.type in ("thinking", "redacted_thinking"):
                message.reasoning += block.thinking
            elif self.role == "assistant" and block.type == "tool_use":
                if not block.name:
                    raise missing(f"{where}.name")
                message.tool_calls.append(past_call(block.id, block.name, block.input))
            else:
                add_part(message, block.part(pictures, where))


def add_part(message: pb.Message, part: pb.Part) -> None:
    if part.text and message.parts and message.parts[-1].text:
        message.parts[-1].text += _BETWEEN_BLOCKS + part.text
    else:
        message.parts.append(part)


def _tool_result(result: ContentBlock, pictures: Pictures, path: str) -> pb.Message:
    message = pb.Message(role="tool", tool_call_id=result.tool_use_id)
    if result.is_error:
        # Chat templates have no flag for this, so the model is told in words.
        message.parts.add(text="The tool failed.")
    for index, block in enumerate(result.content):
        add_part(message, block.part(pictures, f"{path}.content[{index}]"))
    return message
