"""The messages of a chat completion request, and their translation."""

from typing import Annotated, Any, Literal

from pydantic import Field

from backends.protocol import worker_pb2 as pb
from gateway.api.common.attachments import Attachments
from gateway.api.common.fields import (
    MAX_PARTS,
    MAX_TOOLS,
    OR_TEXT,
    invalid,
    missing,
)
from gateway.api.common.foreign import Foreign, OrForeign, by_type, foreign_part, readable
from gateway.api.common.tools import (
    past_call,
)
from gateway.api.http.body import Body
from gateway.api.openai.custom_tools import past_custom_call


class ImageUrl(Body):
    url: str


class File(Body):
    filename: str = ""
    file_data: str = ""
    file_id: str = ""


class ContentPart(Body):
    type: Literal["text", "image_url", "refusal", "file", "input_audio"]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None
    file: File | None = None
    input_audio: dict[str, Any] | None = None

    def translate(self, attachments: Attachments, path: str) -> pb.Part:
        if self.type == "file" and self.file:
            return attachments.from_file(self.file.filename, self.file.file_data, by_type(path, self.type))
        if self.type == "input_audio" and self.input_audio:
            return attachments.omit("A recording", by_type(path, self.type))
        if self.type in ("file", "input_audio"):
            cause = f"{path}.type is {self.type}, but the part has no field of that name"
            raise invalid(cause, "Add it, or change the type", param=f"{path}.type")
        value: ImageUrl | str | None = getattr(self, self.type)
        if value is None:
            raise missing(f"{path}.{self.type}")
        text = value.url if isinstance(value, ImageUrl) else value
        if self.type == "image_url":
            return attachments.from_url(text, f"{path}.image_url")
        return pb.Part(text=text)


class FunctionCall(Body):
    name: str
    arguments: str | dict[str, Any] = ""


class CustomCall(Body):
    name: str
    input: str = ""


class ToolCall(Body):
    id: str = ""
    type: Literal["function", "custom"] = "function"
    function: FunctionCall | None = None
    custom: CustomCall | None = None

    def translate(self, path: str) -> pb.ToolCall:
        if self.custom:
            return past_custom_call(self.id, self.custom.name, self.custom.input)
        if self.function is None:
            raise missing(f"{path}.{self.type}")
        return past_call(self.id, self.function.name, self.function.arguments)


Content = Annotated[list[OrForeign[ContentPart]], Field(max_length=MAX_PARTS, fail_fast=True), OR_TEXT]


class ChatMessage(Body):
    # Beyond OpenAI's roles, a model's config may name its own under `roles`.
    role: Annotated[str, Field(min_length=1, max_length=64)]
    content: Content | None = None
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    refusal: str = ""
    tool_calls: list[ToolCall] = Field([], max_length=MAX_TOOLS)
    tool_call_id: str = ""
    function_call: FunctionCall | None = None

    def translate(self, attachments: Attachments, path: str) -> pb.Message:
        if self.content is None and self.role not in ("assistant", "tool", "function"):
            raise missing(f"{path}.content")
        message = pb.Message(
            role="tool" if self.role == "function" else self.role,
            name=self.name,
            tool_call_id=self.tool_call_id,
        )
        thoughts = [self.reasoning_content or self.reasoning]
        for index, part in enumerate(self.content or ()):
            where = f"{path}.content[{index}]"
            if isinstance(part, Foreign) and self.role == "assistant" and part.type.endswith("thinking"):
                # Mistral and proxies for Anthropic put thoughts here. The model would imitate a note.
                thoughts.append(readable(part.fields.get("thinking"), attachments, part.label(where)))
            elif isinstance(part, Foreign):
                message.parts.append(foreign_part(part, attachments, where))
            else:
                message.parts.append(part.translate(attachments, where))
        message.reasoning = "".join(thoughts)
        if self.refusal:
            message.parts.add(text=self.refusal)
        for index, call in enumerate(self.tool_calls):
            message.tool_calls.append(call.translate(f"{path}.tool_calls[{index}]"))
        if self.function_call:
            message.tool_calls.append(past_call("", self.function_call.name, self.function_call.arguments))
        return message
