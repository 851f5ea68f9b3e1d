"""A chat completion request, and its translation."""

from typing import Any, Literal

from pydantic import Field

from backends.protocol import worker_pb2 as pb
from gateway.api.common.attachments import Attachments
from gateway.api.common.fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    TokenBudget,
    TopLogprobs,
    invalid,
    json_text,
    missing,
    within_size,
)
from gateway.api.common.foreign import Foreign, OrForeign
from gateway.api.common.tools import (
    BudgetFields,
    Effort,
    Function,
    ReasoningBudget,
    ToolName,
    choose_tools,
    function_tool,
    offer_tools,
    set_effort,
    set_reasoning_budget,
)
from gateway.api.http.body import Body
from gateway.api.openai.chat_messages import ChatMessage
from gateway.api.openai.custom_tools import custom_tool
from gateway.api.openai.request import GenerationRequest


class Grammar(Body):
    syntax: str = ""
    definition: str = ""


class InputFormat(Body):
    type: Literal["text", "grammar"] = "text"
    grammar: Grammar | None = None


class Custom(Body):
    name: ToolName
    description: str = ""
    format: InputFormat | None = None

    @property
    def grammar(self) -> Grammar | None:
        return self.format.grammar if self.format else None


class Tool(Body):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    def translate(self, path: str) -> pb.Tool:
        if custom := self.custom:
            grammar = custom.grammar or Grammar()
            return custom_tool(custom.name, custom.description, grammar.syntax, grammar.definition)
        if self.function is None:
            raise missing(f"{path}.{self.type}")
        return function_tool(self.function)


class FunctionName(Body):
    name: ToolName


class NamedTool(Body):
    type: Literal["function", "custom"] = "function"
    function: FunctionName | None = None
    custom: FunctionName | None = None

    def name(self, path: str) -> str:
        if not (named := self.custom or self.function):
            raise missing(f"{path}.{self.type}")
        return named.name


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(min_length=1, max_length=MAX_TOOLS)


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Reasoning(Body):
    effort: Effort | None = None
    enabled: bool | None = None
    # OpenRouter's name for the budget.
    max_tokens: ReasoningBudget | None = None


class ChatRequest(GenerationRequest, BudgetFields):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: TokenBudget | None = None
    max_tokens: TokenBudget | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs | None = None
    tools: list[OrForeign[Tool]] = Field([], max_length=MAX_TOOLS)
    tool_choice: NamedTool | AllowedChoice | str | None = None
    parallel_tool_calls: bool | None = None
    functions: list[Function] = Field([], max_length=MAX_TOOLS)
    function_call: FunctionName | str | None = None
    reasoning_effort: Effort | None = None
    reasoning: Reasoning | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    continue_final_message: bool = False
    metadata: dict[str, Any] = Field({}, max_length=64)
    modalities: list[Literal["text"]] = Field([], max_length=8)
    store: bool = False

    def translate(self, attachments: Attachments, extra_roles: set[str]) -> pb.Generate:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs needs logprobs", "Set logprobs to true", param="top_logprobs")
        top_logprobs = (self.top_logprobs or 0) if self.logprobs else None
        job = self.job(self.max_completion_tokens or self.max_tokens, top_logprobs)
        roles = {"system", "developer", "user", "assistant", "tool", "function"} | extra_roles
        for index, message in enumerate(self.messages):
            path = f"messages[{index}]"
            if message.role not in roles:
                remedy = f"Use one of: {', '.join(sorted(roles))}"
                raise invalid(f"{path}.role is {message.role!r}", remedy, param=f"{path}.role")
            job.chat.messages.append(message.translate(attachments, path))
        self._add_tools(job.chat)
        self._add_template_settings(job.chat)
        return job

    @property
    def custom_tools(self) -> list[Custom]:
        return [tool.custom for tool in self.tools if isinstance(tool, Tool) and tool.custom]

    @property
    def wants_unusable_tool(self) -> bool:
        is_unusable = [isinstance(tool, Foreign) for tool in self.tools]
        return self.tool_choice == "required" and bool(is_unusable) and all(is_unusable)

    def _add_tools(self, chat: pb.Chat) -> None:
        if self.tools and self.functions:
            raise invalid(
                "The request has both tools and the older functions", "Send only tools", param="functions"
            )
        tools = (tool.translate(f"tools[{i}]") for i, tool in enumerate(self.tools) if isinstance(tool, Tool))
        offer_tools(chat, map(function_tool, self.functions) if self.functions else tools)
        param = "tool_choice" if self.tool_choice else "function_call"
        match self.tool_choice or self.function_call:
            case str(mode) if not self.wants_unusable_tool:
                choose_tools(chat, mode, param=param)
            case NamedTool() as tool:
                choose_tools(chat, "required", {tool.name(param)}, param)
            case FunctionName(name=name):
                choose_tools(chat, "required", {name}, param)
            case AllowedChoice(allowed_tools=allowed):
                path = "tool_choice.allowed_tools.tools"
                names = {tool.name(f"{path}[{index}]") for index, tool in enumerate(allowed.tools)}
                choose_tools(chat, allowed.mode, names)
        if self.functions:
            # A reply in the older `function_call` format can hold only one call.
            chat.parallel_tool_calls = False
        elif self.parallel_tool_calls is not None:
            chat.parallel_tool_calls = self.parallel_tool_calls

    def _add_template_settings(self, chat: pb.Chat) -> None:
        reasoning = self.reasoning or Reasoning()
        set_effort(chat, self.reasoning_effort or reasoning.effort)
        set_reasoning_budget(chat, *self.budgets, reasoning.max_tokens)
        variables = dict(self.chat_template_kwargs)
        # The worker must know, since thinking decides where a constraint starts.
        if (think := variables.pop("enable_thinking", reasoning.enabled)) is not None:
            chat.think = think not in (False, "false")
        if variables:
            param = "chat_template_kwargs"
            chat.template_kwargs_json = within_size(json_text(variables, param), param)
        for name, value in self.metadata.items():
            chat.metadata[name] = value if isinstance(value, str) else json_text(value, "metadata")
        if self.continue_final_message and self.messages[-1].role != "assistant":
            cause = "continue_final_message is set, but the last message is not the assistant's"
            raise invalid(cause, "End with the text to continue", param="continue_final_message")
        chat.continue_last = self.continue_final_message
