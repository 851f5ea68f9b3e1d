"""The items of a response's input, and their translation to messages."""

from typing import Annotated, Any, Literal

from pydantic import Field

from backends.protocol import worker_pb2 as pb
from gateway.api.common.fields import MAX_PARTS, OR_TEXT, missing
from gateway.api.common.pictures import Pictures
from gateway.api.common.tools import past_call
from gateway.api.http.body import Body


class Content(Body):
    type: Literal[
        "input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal", "input_image"
    ]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    # These two describe an earlier output, which clients send back as it came.
    annotations: Any = None
    logprobs: Any = None

    def translate(self, pictures: Pictures, path: str) -> pb.Part:
        field = {"input_image": "image_url", "refusal": "refusal"}.get(self.type, "text")
        value: str | None = getattr(self, field)
        if value is None:
            raise missing(f"{path}.{field}")
        return pictures.from_url(value, f"{path}.{field}") if field == "image_url" else pb.Part(text=value)


Contents = Annotated[list[Content], Field(max_length=MAX_PARTS, fail_fast=True), OR_TEXT]


class Item(Body):
    type: Literal["message", "function_call", "function_call_output", "reasoning", "item_reference"] = (
        "message"
    )
    id: str = ""
    status: str = ""
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Contents | None = None
    summary: Contents = Field([])
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Contents | None = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    def add_to(self, chat: pb.Chat, pictures: Pictures, path: str) -> None:
        if self.type == "reasoning":
            thoughts = "".join(part.text or "" for part in self.content or self.summary)
            chat.messages.add(role="assistant", reasoning=thoughts)
        elif self.type == "function_call":
            if not self.name:
                raise missing(f"{path}.name")
            _assistant_turn(chat).tool_calls.append(past_call(self.call_id, self.name, self.arguments))
        elif self.type == "function_call_output":
            parts = _parts(self.output, pictures, f"{path}.output")
            chat.messages.add(role="tool", tool_call_id=self.call_id, parts=parts)
        elif self.role is None:
            raise missing(f"{path}.role")
        else:
            message = _assistant_turn(chat) if self.role == "assistant" else chat.messages.add(role=self.role)
            message.parts.extend(_parts(self.content, pictures, f"{path}.content"))


def _assistant_turn(chat: pb.Chat) -> pb.Message:
    """Reasoning, text and calls are separate items here, but one message in a chat template."""
    if chat.messages and chat.messages[-1].role == "assistant":
        return chat.messages[-1]
    return chat.messages.add(role="assistant")


def _parts(contents: list[Content] | None, pictures: Pictures, path: str) -> list[pb.Part]:
    if contents is None:
        raise missing(path)
    return [part.translate(pictures, f"{path}[{index}]") for index, part in enumerate(contents)]
