"""The parts of an item's content or output."""

from typing import Annotated, Any, Literal

from pydantic import Field

from backends.protocol import worker_pb2 as pb
from gateway.api.common.attachments import Attachments
from gateway.api.common.fields import MAX_PARTS, OR_TEXT, invalid, missing
from gateway.api.common.foreign import Foreign, OrForeign, by_type, foreign_part
from gateway.api.http.body import Body


class Content(Body):
    type: Literal[
        "input_text",
        "output_text",
        "text",
        "reasoning_text",
        "summary_text",
        "refusal",
        "input_image",
        "input_file",
    ]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    filename: str = ""
    file_data: str = ""
    file_id: str = ""
    file_url: str = ""
    # These two describe an earlier output, which clients send back as it came.
    annotations: Any = None
    logprobs: Any = None

    def translate(self, attachments: Attachments, path: str) -> pb.Part:
        if self.type == "input_file":
            if not (self.file_data or self.file_id or self.file_url):
                remedy = "Add file_data, or change the type"
                raise invalid(
                    f"{path}.type is input_file, but the part has no file", remedy, param=f"{path}.type"
                )
            return attachments.from_file(self.filename, self.file_data, by_type(path, self.type))
        if self.type == "input_image" and self.file_id and not self.image_url:
            return attachments.omit("A picture", f"{path}.file_id")
        field = {"input_image": "image_url", "refusal": "refusal"}.get(self.type, "text")
        value: str | None = getattr(self, field)
        if value is None:
            raise missing(f"{path}.{field}")
        return attachments.from_url(value, f"{path}.{field}") if field == "image_url" else pb.Part(text=value)


Contents = Annotated[list[OrForeign[Content]], Field(max_length=MAX_PARTS, fail_fast=True), OR_TEXT]


def to_parts(contents: list[Content | Foreign] | None, attachments: Attachments, path: str) -> list[pb.Part]:
    if contents is None:
        raise missing(path)
    return [
        foreign_part(part, attachments, f"{path}[{index}]")
        if isinstance(part, Foreign)
        else part.translate(attachments, f"{path}[{index}]")
        for index, part in enumerate(contents)
    ]
