"""A request for a response, and the translation of its settings."""

from typing import Annotated, Any, Final, Literal

from pydantic import Field, ValidatorFunctionWrapHandler, WrapValidator

from backends.protocol import worker_pb2 as pb
from gateway.api.common.fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    OrString,
    Stops,
    TokenBudget,
    TopLogprobs,
    invalid,
    missing,
    schema_constraint,
)
from gateway.api.common.foreign import Foreign, OrForeign, as_given
from gateway.api.common.tools import (
    BudgetFields,
    Effort,
    ToolName,
    choose_tools,
    offer_tools,
    set_effort,
    set_reasoning_budget,
)
from gateway.api.common.wire import Json
from gateway.api.http.body import Body
from gateway.api.openai.request import NamedSchema, PredictFields
from gateway.api.openai.responses.items import Item
from gateway.api.openai.responses.tools import Identity, Tool, Toolbox, Tools

_INCLUDE_LOGPROBS: Final = "message.output_text.logprobs"
# Ignoring one of these fields would change the meaning of the request, so they are refused.
_REFUSED: Final = {
    "background": "Wait for the reply, or stream it",
    "conversation": "Use previous_response_id",
    "prompt": "Send the prompt's text as instructions",
}


class NamedTool(Body):
    type: Literal["function", "custom", "namespace"]
    name: ToolName
    namespace: str = ""


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[OrForeign[NamedTool]] = Field(min_length=1, max_length=MAX_TOOLS)


def _read_choice(choice: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """A faulty list of allowed tools must not pass as a tool of a foreign type."""
    is_list = isinstance(choice, dict) and choice.get("type") == "allowed_tools"
    return AllowedTools.model_validate(choice) if is_list else validate(choice)


ToolChoice = Annotated[OrForeign[NamedTool] | AllowedTools | str, WrapValidator(_read_choice)]


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class Text(Body):
    format: TextFormat | None = None


class Reasoning(Body):
    effort: Effort | None = None


Items = Annotated[
    list[OrForeign[Item]],
    Field(max_length=MAX_MESSAGES, fail_fast=True),
    OrString(lambda text: {"role": "user", "content": text}),
]


class ResponseRequest(PredictFields, BudgetFields):
    model: str = ""
    input: Items = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: TokenBudget | None = None
    stop: Stops = Field([])
    stream: bool = False
    store: bool = True
    tools: Tools = Field([])
    tool_choice: ToolChoice = "auto"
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
        """Build the job up to its instructions. The caller appends the conversation, then calls `offer`."""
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
        set_reasoning_budget(job.chat, *self.budgets)
        return job

    def offer(self, chat: pb.Chat, toolbox: Toolbox) -> None:
        choice = self.tool_choice
        if isinstance(choice, str):
            offer_tools(chat, toolbox.functions())
            if choice == "required" and self.tools and not chat.tools:
                toolbox.ignored.append("tool_choice")
            else:
                choose_tools(chat, choice)
            return
        mode, wanted = (
            (choice.mode, choice.tools) if isinstance(choice, AllowedTools) else ("required", [choice])
        )
        names = {name for tool in wanted for name in toolbox.chosen(_identity(tool))}
        offer_tools(chat, toolbox.functions(names))
        # A choice of only the vendor's own tools rules out all of the client's.
        choose_tools(chat, mode if names else "none", names)
        if not names:
            toolbox.ignored.append("tool_choice")

    def _constraint(self) -> pb.Constraint | None:
        wanted = self.text.format if self.text else None
        if wanted is None or wanted.type == "text":
            return None
        if wanted.type == "json_schema" and wanted.definition is None:
            raise missing("text.format.schema")
        return schema_constraint(wanted.definition, "text.format")

    def ignored(self) -> list[str]:
        unused = [f"include[{name}]" for name in self.include if name != _INCLUDE_LOGPROBS]
        return self.unknown() + unused + self.overruled(self.max_output_tokens)

    def echoed(self) -> Json:
        """The settings that a response repeats."""
        plain = {"instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p", "store"}
        plain |= {"top_logprobs", "metadata", "background", "reasoning"}
        given = self.model_dump(include={"text"}, by_alias=True, exclude_unset=True)
        return self.model_dump(include=plain) | {
            "tools": [as_given(tool) for tool in self.tools if isinstance(tool, Tool) and tool.is_offered],
            "tool_choice": as_given(self.tool_choice),
            "text": {"format": {"type": "text"}} | given.get("text", {}),
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "truncation": self.truncation or "disabled",
        }


def _identity(tool: NamedTool | Foreign) -> Identity:
    if isinstance(tool, Foreign):
        return Identity(tool.type, tool.type)
    return Identity(tool.type, tool.name, tool.namespace)
