"""A request for a response, and the translation of its settings."""

from collections.abc import Iterator
from typing import Annotated, Any, Final, Literal

from pydantic import Field

from backends.protocol import worker_pb2 as pb
from gateway.api.common.fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    OrString,
    SamplingFields,
    Stops,
    TokenBudget,
    TopLogprobs,
    invalid,
    missing,
    schema_constraint,
)
from gateway.api.common.tools import Effort, ToolName, choose_tools, make_tool, offer_tools, set_effort
from gateway.api.common.wire import Json
from gateway.api.http.body import Body
from gateway.api.openai.request import NamedSchema
from gateway.api.openai.responses.items import Item

_INCLUDE_LOGPROBS: Final = "message.output_text.logprobs"
# Ignoring one of these fields would change the meaning of the request, so they are refused.
_REFUSED: Final = {
    "background": "Wait for the reply, or stream it",
    "conversation": "Use previous_response_id",
    "prompt": "Send the prompt's text as instructions",
}


class Tool(Body):
    type: Annotated[str, Field(max_length=100)]
    name: ToolName | None = None
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class NamedTool(Body):
    type: Literal["function"]
    name: ToolName


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(min_length=1, max_length=MAX_TOOLS)


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class Text(Body):
    format: TextFormat | None = None


class Reasoning(Body):
    effort: Effort | None = None


Items = Annotated[
    list[Item],
    Field(max_length=MAX_MESSAGES, fail_fast=True),
    OrString(lambda text: {"role": "user", "content": text}),
]


class ResponseRequest(SamplingFields):
    model: str = ""
    input: Items = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: TokenBudget | None = None
    stop: Stops = Field([])
    stream: bool = False
    store: bool = True
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: NamedTool | AllowedTools | str = "auto"
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    top_logprobs: TopLogprobs | None = None
    include: list[Annotated[str, Field(max_length=100)]] = Field([], max_length=32)
    truncation: Literal["auto", "disabled"] | None = None
    metadata: dict[str, str] = Field({}, max_length=64)
    background: bool = False
    conversation: Any = None
    prompt: Any = None

    def job(self) -> pb.Generate:
        """Build the job up to its instructions. The caller appends the conversation."""
        for name, remedy in _REFUSED.items():
            if getattr(self, name):
                raise invalid(f"This server does not support {name}", remedy, param=name)
        wants_logprobs = self.top_logprobs or _INCLUDE_LOGPROBS in self.include
        job = pb.Generate(
            chat=pb.Chat(parallel_tool_calls=self.parallel_tool_calls, metadata=self.metadata),
            sampling=self.sampling(self.max_output_tokens, self.stop),
            constraint=self._constraint(),
            top_logprobs=(self.top_logprobs or 0) if wants_logprobs else None,
            trim=None if self.truncation is None else self.truncation == "auto",
            stream=self.stream,
        )
        if self.instructions:
            job.chat.messages.add(role="system", parts=[pb.Part(text=self.instructions)])
        set_effort(job.chat, self.reasoning.effort if self.reasoning else None)
        offer_tools(job.chat, self._functions())
        match self.tool_choice:
            case str(mode):
                choose_tools(job.chat, mode)
            case NamedTool(name=name):
                choose_tools(job.chat, "required", {name})
            case AllowedTools(mode=mode, tools=allowed):
                choose_tools(job.chat, mode, {tool.name for tool in allowed})
        return job

    def _functions(self) -> Iterator[pb.Tool]:
        for index, tool in enumerate(self.tools):
            if tool.type == "function":
                if tool.name is None:
                    raise missing(f"tools[{index}].name")
                yield make_tool(tool.name, tool.description, tool.parameters, strict=tool.strict)

    def _constraint(self) -> pb.Constraint | None:
        wanted = self.text.format if self.text else None
        if wanted is None or wanted.type == "text":
            return None
        if wanted.type == "json_schema" and wanted.definition is None:
            raise missing("text.format.schema")
        return schema_constraint(wanted.definition, "text.format")

    def ignored(self) -> list[str]:
        tools = [f"tools[type={tool.type}]" for tool in self.tools if tool.type != "function"]
        return (
            self.unknown()
            + tools
            + [f"include[{name}]" for name in self.include if name != _INCLUDE_LOGPROBS]
        )

    def echoed(self) -> Json:
        """The settings that a response repeats."""
        plain = {"instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p", "store"}
        plain |= {"top_logprobs", "metadata", "background", "tool_choice", "reasoning"}
        given = self.model_dump(include={"tools", "text"}, by_alias=True, exclude_unset=True)
        return self.model_dump(include=plain) | {
            "tools": [tool for tool in given.get("tools", ()) if tool["type"] == "function"],
            "text": {"format": {"type": "text"}} | given.get("text", {}),
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "truncation": self.truncation or "disabled",
        }
