"""A Messages request, and its translation."""

from collections.abc import Iterator
from typing import Annotated, Any, Final, Literal

from pydantic import Field

from backends.protocol import worker_pb2 as pb
from gateway.api.anthropic.built_in import built_in
from gateway.api.anthropic.content import Blocks, ContentBlock, Message, Thoughts, add_block, join_blocks
from gateway.api.anthropic.deferred import DeferredTools
from gateway.api.anthropic.past_calls import restore_argument_order
from gateway.api.common.attachments import Attachments
from gateway.api.common.fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    SamplingFields,
    Stops,
    TokenLimit,
    missing,
    schema_constraint,
)
from gateway.api.common.foreign import Foreign
from gateway.api.common.tools import (
    BudgetFields,
    Effort,
    ReasoningBudget,
    ToolName,
    choose_tools,
    make_tool,
    offer_tools,
    set_effort,
    set_reasoning_budget,
)
from gateway.api.http.body import Body

_CHOICES: Final = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


class Tool(Body):
    # Any other type is a tool that Anthropic defines.
    type: Annotated[str, Field(max_length=100)] = "custom"
    name: ToolName | None = None
    description: str = ""
    input_schema: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False

    @property
    def is_offered(self) -> bool:
        return self.type == "custom" or built_in(self.type) is not None


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: ReasoningBudget | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountRequest(BudgetFields):
    model: str = ""
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Blocks = Field([])
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None

    def job(self, attachments: Attachments) -> pb.Generate:
        # In this API a model thinks only when asked to.
        chat = pb.Chat(think=self.thinking is not None and self.thinking.type != "disabled")
        set_effort(chat, self.output_config.effort if self.output_config else None)
        set_reasoning_budget(chat, self.thinking.budget_tokens if self.thinking else None, *self.budgets)
        system = pb.Message(role="system")
        for index, block in enumerate(self.system):
            if not _is_billing_header(block):
                add_block(system, block, attachments, f"system[{index}]")
        if any(part.text or part.image for part in system.parts):
            chat.messages.append(system)
        offer_tools(chat, self._own_tools())
        deferred = DeferredTools(chat)
        thoughts: Thoughts = []
        for index, message in enumerate(self.messages):
            deferred.described(message).add_to(chat, thoughts, attachments, f"messages[{index}]")
        join_blocks(chat, thoughts)
        restore_argument_order(chat, {tool.name: tool.input_schema for tool in self.tools})
        last = chat.messages[-1]
        chat.continue_last = last.role == "assistant" and not last.tool_calls
        if choice := self.tool_choice:
            if choice.type == "tool" and not choice.name:
                raise missing("tool_choice.name")
            if self._wants_unusable_tool():
                choose_tools(chat, "none")
            else:
                choose_tools(chat, _CHOICES[choice.type], {choice.name} if choice.type == "tool" else ())
            if choice.disable_parallel_tool_use:
                chat.parallel_tool_calls = False
        deferred.drop_unloaded()
        return pb.Generate(chat=chat)

    def _wants_unusable_tool(self) -> bool:
        """Whether `tool_choice` asks for a call that only a tool of Anthropic's own could answer."""
        choice = self.tool_choice
        if choice is None or choice.type not in ("any", "tool"):
            return False
        wanted = [tool for tool in self.tools if choice.type == "any" or tool.name == choice.name]
        return bool(wanted) and not any(tool.is_offered for tool in wanted)

    def _own_tools(self) -> Iterator[pb.Tool]:
        # Only a tool of the client's can load another, since Anthropic's own search does not run here.
        loaders = [tool.type for tool in self.tools if not tool.defer_loading]
        can_load = "custom" in loaders and not any(kind.startswith("tool_search") for kind in loaders)
        for index, tool in enumerate(self.tools):
            if tool.is_offered:
                if tool.name is None:
                    raise missing(f"tools[{index}].name")
                description, schema = built_in(tool.type) or (tool.description, tool.input_schema)
                made = make_tool(tool.name, description, schema, strict=tool.strict)
                made.deferred = tool.defer_loading and can_load
                yield made

    def ignored(self) -> list[str]:
        names = self.unknown() + [f"tools[type={tool.type}]" for tool in self.tools if not tool.is_offered]
        names += ["tool_choice"] if self._wants_unusable_tool() else []
        return names + (
            ["system[x-anthropic-billing-header]"] if any(map(_is_billing_header, self.system)) else []
        )


def _is_billing_header(block: ContentBlock | Foreign) -> bool:
    """Claude Code starts its system prompt with a line that keeps changing, which would defeat the cache."""
    text = (block.text or "").strip() if isinstance(block, ContentBlock) else ""
    return text.startswith("x-anthropic-billing-header:") and "\n" not in text


class MessagesRequest(CountRequest, SamplingFields):
    max_tokens: TokenLimit
    stop_sequences: Stops = Field([])
    stream: bool = False
    # The older name of `output_config.format`.
    output_format: OutputFormat | None = None

    def job(self, attachments: Attachments) -> pb.Generate:
        return pb.Generate(
            chat=super().job(attachments).chat,
            sampling=self.sampling(self.max_tokens, self.stop_sequences),
            constraint=self._constraint(),
            stream=self.stream,
        )

    def _constraint(self) -> pb.Constraint | None:
        if self.output_config and self.output_config.format:
            return schema_constraint(self.output_config.format.definition, "output_config.format")
        if self.output_format:
            return schema_constraint(self.output_format.definition, "output_format")
        return None
