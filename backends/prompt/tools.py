"""Decides how a request's tools are offered, constrained and read back."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from backends.prompt.chat.turns import parameters_of
from backends.prompt.constraint.schema import Schema
from backends.prompt.formats import BARE_JSON, HERMES, CallFormat
from backends.prompt.function_keys import FunctionKeys
from backends.prompt.plan import ReplyPlan
from backends.prompt.refusals import invalid
from backends.protocol import worker_pb2 as pb

_MESSAGE_PARAMETERS = (
    '{"type": "object", "properties": {"message": {"type": "string"}}, "required": ["message"]}'
)


def check_tools(chat: pb.Chat) -> None:
    names = [tool.name for tool in chat.tools]
    for name in names:
        if not name or len(name) > 128 or not name.isprintable() or set(name) & set(' <>[]{}"'):
            cause = f"The tool name {name[:200]!r} cannot be written in a call"
            raise invalid(cause, "Use 1 to 128 characters, with no spaces, quotes or brackets", param="tools")
    if len(set(names)) < len(names):
        raise invalid("Two tools have the same name", "Give each tool its own name", param="tools")
    if chat.forced_tool and chat.forced_tool not in names:
        cause = f"`tool_choice` names {chat.forced_tool[:200]!r}, which is not in `tools`"
        raise invalid(cause, "Name one of the request's tools", param="tool_choice")
    if chat.tool_choice == pb.TOOL_CHOICE_REQUIRED and not names:
        raise invalid(
            "`tool_choice` requires a call, but there are no tools", "Send `tools` too", param="tool_choice"
        )


def plan_tools(
    plan: ReplyPlan, chat: pb.Chat, row: CallFormat, keys: FunctionKeys, go_templates: bool
) -> tuple[ReplyPlan, list[dict[str, Any]]]:
    """The plan with its tools filled in, and the tools as the prompt should list them."""
    tools = list(chat.tools)
    required = chat.tool_choice == pb.TOOL_CHOICE_REQUIRED or bool(chat.forced_tool)
    # LocalAI holds a model with Go templates to its tools unless the config says otherwise.
    configured = go_templates and keys.grammar and bool(tools)
    only_calls = configured and not (required or keys.mixed or keys.trigger or plan.constraint is not None)
    no_action = None
    if only_calls and keys.no_action:
        no_action = keys.no_action
        while any(tool.name == no_action for tool in tools):
            no_action += "_"
        description = keys.no_action_description
        tools.append(pb.Tool(name=no_action, description=description, parameters_json=_MESSAGE_PARAMETERS))
    parameters = {tool.name: parameters_of(tool) for tool in tools}
    callable_tools = [tool for tool in tools if chat.forced_tool in ("", tool.name)]
    held = [tool for tool in callable_tools if required or configured or tool.strict]
    # Held to a format that it was never taught, a model repeats its call and does not know to end.
    one_call = configured or (bool(held) and row is BARE_JSON)
    parallel = (
        chat.parallel_tool_calls if chat.HasField("parallel_tool_calls") else keys.parallel or not one_call
    )
    plan = replace(
        plan,
        tools=parameters,
        callable=[tool.name for tool in callable_tools],
        call_schemas={tool.name: _schema(tool, parameters[tool.name]) for tool in held},
        must_call=required or only_calls,
        parallel=parallel and not chat.forced_tool,
        no_action=no_action,
        constraint=None if required else plan.constraint,
        param="tools" if required or (held and plan.constraint is None) else plan.param,
    )
    patterns = keys if keys.patterns and not plan.constrained else None
    lazy = bool(tools) and keys.grammar and not (plan.constrained or patterns)
    plan = replace(plan, formats=_formats(row, plan), call_patterns=patterns, lazy=lazy)
    shown = callable_tools if not row.trigger else tools
    return plan, [
        {"name": tool.name, "description": tool.description, "parameters": parameters[tool.name]}
        | ({"strict": True} if tool.strict and go_templates else {})
        for tool in shown
        if not tool.deferred
    ]


def _schema(tool: pb.Tool, parameters: dict[str, Any]) -> Schema:
    is_empty = parameters == {"type": "object", "properties": {}}
    return Schema(parameters, "tools") if is_empty else Schema.parse(tool.parameters_json, "tools")


def _formats(row: CallFormat, plan: ReplyPlan) -> Sequence[CallFormat]:
    """Left free, models drift into the two commonest formats, so those are read too."""
    if plan.constrained or plan.harmony:
        return [row]
    triggers = {row.trigger}
    return [row, *(other for other in (BARE_JSON, HERMES) if other.trigger not in triggers)]
