"""Tool definitions and calls, between a dialect's values and the worker's."""

import json
from collections.abc import Collection, Iterable
from typing import Annotated, Any, Final, Literal

from pydantic import Field
from pydantic_core import from_json

from backends.protocol import worker_pb2 as pb
from backends.surrogates import without_lone_surrogates
from gateway.api.common.fields import INT32_MAX, MAX_TOOLS_BYTES, invalid, json_text, within_size
from gateway.api.http.body import Body

CHOICES: Final = {
    "auto": pb.TOOL_CHOICE_AUTO,
    "none": pb.TOOL_CHOICE_NONE,
    "required": pb.TOOL_CHOICE_REQUIRED,
}

ToolName = Annotated[str, Field(min_length=1, max_length=256)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

ReasoningBudget = Annotated[int, Field(ge=-1)]


class BudgetFields(Body):
    reasoning_budget: ReasoningBudget | None = None
    # llama-server's names for it.
    reasoning_budget_tokens: ReasoningBudget | None = None
    thinking_budget_tokens: ReasoningBudget | None = None

    @property
    def budgets(self) -> tuple[int | None, ...]:
        return self.reasoning_budget, self.reasoning_budget_tokens, self.thinking_budget_tokens


class Function(Body):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


def make_tool(name: str, description: str, schema: dict[str, Any] | None, *, strict: bool) -> pb.Tool:
    parameters = json_text(schema or {"type": "object", "properties": {}}, "tools")
    return pb.Tool(
        name=name, description=description, parameters_json=within_size(parameters, "tools"), strict=strict
    )


def function_tool(function: Function) -> pb.Tool:
    return make_tool(function.name, function.description, function.parameters, strict=function.strict)


def loaded_tool_text(tool: pb.Tool) -> str:
    """Describes a deferred tool in the message that loads it."""
    parameters = json.loads(tool.parameters_json)
    definition = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return f"You can now call this tool too:\n{json.dumps(definition, ensure_ascii=False)}"


def offer_tools(chat: pb.Chat, tools: Iterable[pb.Tool]) -> None:
    names: set[str] = set()
    size_bytes = 0
    for tool in tools:
        if tool.name in names:
            raise invalid(f"Two tools are named {tool.name!r}", "Give each tool its own name", param="tools")
        if (size_bytes := size_bytes + tool.ByteSize()) > MAX_TOOLS_BYTES:
            raise invalid(
                f"The tools exceed the limit of {MAX_TOOLS_BYTES} bytes", "Offer fewer", param="tools"
            )
        names.add(tool.name)
        chat.tools.append(tool)


def choose_tools(chat: pb.Chat, mode: str, names: Collection[str] = (), param: str = "tool_choice") -> None:
    """Say whether the model may or must call a tool; with `names`, only one of those."""
    if mode not in CHOICES:
        raise invalid(
            f"{param} is {mode[:80]!r}", "Use auto, none or required, or name a function", param=param
        )
    offered = {tool.name for tool in chat.tools}
    for name in names:
        if name not in offered:
            raise invalid(
                f"{param} names {name[:80]!r}, which is not in tools", "Name one that is", param=param
            )
    if mode == "required" and not offered:
        raise invalid(
            f"{param} requires a call, but the request has no function tools", "Add tools", param=param
        )
    chat.tool_choice = CHOICES[mode]
    if mode == "required" and len(names) == 1:
        (chat.forced_tool,) = names
    elif names:
        allowed = [tool for tool in chat.tools if tool.name in names]
        del chat.tools[:]
        chat.tools.extend(allowed)


def past_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> pb.ToolCall:
    """A call in the conversation's history."""
    if isinstance(arguments, str):
        # These are JSON inside a string, so the body's parser has not seen their escapes.
        text = without_lone_surrogates(arguments.encode()).decode()
    else:
        text = json_text(arguments, "messages")
    return pb.ToolCall(id=call_id, name=name, arguments_json=text or "{}")


def arguments_object(arguments: str) -> dict[str, Any] | None:
    """Parse a call's arguments. Return None if they are not a JSON object, or were cut short."""
    try:
        value = from_json(without_lone_surrogates(arguments.encode()) or "{}", allow_inf_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def set_reasoning_budget(chat: pb.Chat, *budgets: int | None) -> None:
    """Take the first budget that was given. -1 lifts the limit, even one in the model's config."""
    if (budget := next((each for each in budgets if each is not None), None)) is not None:
        chat.reasoning_budget = min(budget, INT32_MAX)


def set_effort(chat: pb.Chat, effort: Effort | None) -> None:
    if effort == "none":
        chat.think = False
    elif effort:
        chat.reasoning_effort = effort
