"""Ollama's chat templates: Go's syntax, with Ollama's variables."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Final

from backends.prompt.gotemplate import GoTemplate
from backends.prompt.gotemplate.nodes import Block, Body, Lookup, Pipeline
from backends.prompt.gotemplate.parser import parse
from backends.prompt.gotemplate.values import PrintsJson, Struct, from_json
from backends.protocol import worker_pb2 as pb

# A template without `.Messages` writes one exchange. It is run for each, and the last is cut at `.Response`.
_EXCHANGES: Final = parse('{{range .Earlier}}{{template "\x01" .}}{{end}}{{template "\x02" .Last}}')[None]
_RESPONSE: Final = parse("{{ .Response }}")[None]
_JINJA_NAMES: Final = {
    "Tools": "tools",
    "Think": "enable_thinking",
    "IsThinkSet": "enable_thinking",
    "ThinkLevel": "reasoning_effort",
}


class _JsonList(list[Any], PrintsJson):
    pass


class _JsonMap(dict[str, Any], PrintsJson):
    pass


class OllamaTemplate(GoTemplate):
    """Takes the variables of a Jinja template, so that the same trials find out what it supports."""

    def __init__(self, template: pb.Template) -> None:
        super().__init__(template)
        self.source = template.source
        actions = " ".join(re.findall(r"\{\{[^{}]*", self.source))
        fields = set(re.findall(r"\.(\w+)", actions))
        self.variables = {ours for theirs, ours in _JINJA_NAMES.items() if theirs in fields}
        self._reads_messages = "Messages" in fields
        if not self._reads_messages:
            body = self._bodies[None] + (() if "Response" in fields else _RESPONSE)
            self._bodies |= {None: _EXCHANGES, "\x01": body, "\x02": _until_response(body)[0]}

    def render(self, data: Mapping[str, Any], timeout_s: float = math.inf) -> str:
        messages = _collated([_message(each) for each in data["messages"]])
        think, level = data.get("enable_thinking"), data.get("reasoning_effort", "")
        # Ollama turns thinking on for every model whose template can switch it.
        shared = {"Think": think is not False, "IsThinkSet": True, "ThinkLevel": level}
        # The template would leave a last message of the assistant open, and not start the next one.
        starts_reply = bool(messages) and messages[-1]["Role"] == "assistant"
        if not self._reads_messages:
            exchanges = [shared | each for each in _exchanges(messages)]
            last = shared | _exchanges([])[0] if starts_reply else exchanges.pop()
            return super().render({"Earlier": exchanges, "Last": last}, timeout_s)
        if starts_reply:
            messages.append(_message({"role": "assistant", "content": ""}))
        fields = {
            "System": "\n\n".join(each["Content"] for each in messages if each["Role"] == "system"),
            "Messages": [Struct(each) for each in messages],
            "Tools": _JsonList(map(_tool, data.get("tools", ()))),
            "Response": "",
        }
        return super().render(shared | fields, timeout_s)


def _until_response(body: Body) -> tuple[Body, bool]:
    """The nodes up to the first that prints `.Response`, and whether there is one."""
    for index, node in enumerate(body):
        if isinstance(node, Block):
            inner, found = _until_response(node.body)
            otherwise, found = ((), True) if found else _until_response(node.otherwise)
            if found:
                return (*body[:index], replace(node, body=inner, otherwise=otherwise)), True
        elif isinstance(node, Pipeline):
            operands = (operand for command in node.commands for operand in command)
            if any(isinstance(each, Lookup) and "Response" in each.fields for each in operands):
                return body[:index], True
    return body, False


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    content = message["content"]
    return {
        "Role": message["role"],
        "Content": content if isinstance(content, str) else "".join(part.get("text", "") for part in content),
        "Thinking": message.get("reasoning_content", ""),
        "Images": [],
        "ToolCalls": [_call(index, call) for index, call in enumerate(message.get("tool_calls", ()))],
        "ToolName": message.get("name", ""),
        "ToolCallID": message.get("tool_call_id", ""),
    }


def _collated(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Neighbours of one role are joined, except the results of tools."""
    result: list[dict[str, Any]] = []
    for message in messages:
        if result and result[-1]["Role"] == message["Role"] != "tool":
            result[-1]["Content"] += "\n\n" + message["Content"]
            result[-1]["ToolCalls"] += message["ToolCalls"]
        else:
            result.append(message)
    return result


def _exchanges(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    order = {"system": "System", "user": "Prompt", "assistant": "Response"}
    fields = list(order.values())
    exchanges = [dict.fromkeys(fields, "")]
    for message in messages:
        if field := order.get(message["Role"]):
            if any(exchanges[-1][later] for later in fields[fields.index(field) :]):
                exchanges.append(dict.fromkeys(fields, ""))
            exchanges[-1][field] = message["Content"]
    return exchanges


def _call(index: int, call: Mapping[str, Any]) -> Struct:
    arguments = call["function"]["arguments"]
    arguments = _JsonMap(from_json(arguments)) if isinstance(arguments, dict) else arguments
    function = {"Index": index, "Name": call["function"]["name"], "Arguments": arguments}
    return Struct({"ID": call["id"], "Function": Struct(function, {name: name.lower() for name in function})})


def _tool(tool: Mapping[str, Any]) -> Struct:
    function = tool["function"]
    fields = {
        "Name": function["name"],
        "Description": function["description"],
        "Parameters": _schema(function["parameters"]),
    }
    outer = {"Type": "function", "Function": Struct(fields, json=_in_order(function))}
    return Struct(outer, json=_in_order(tool))


def _schema(schema: Any) -> Struct:
    known = schema if isinstance(schema, dict) else {}
    properties, choices = known.get("properties"), known.get("anyOf")
    properties = properties if isinstance(properties, dict) else {}
    fields = {
        "Type": known.get("type", ""),
        "Description": known.get("description", ""),
        "Required": known.get("required", []),
        "Enum": known.get("enum", []),
        "Items": known.get("items"),
        "Defs": known.get("$defs"),
        "AnyOf": [_schema(each) for each in choices] if isinstance(choices, list) else [],
        "Properties": _JsonMap({name: _schema(each) for name, each in properties.items()}),
    }
    return Struct(fields, json=_in_order(schema))


def _in_order(value: Any) -> Any:
    """Go sorts a map's keys in JSON, and keeps a struct's order."""
    if isinstance(value, dict):
        return Struct({key: _in_order(each) for key, each in value.items()})
    return [_in_order(each) for each in value] if isinstance(value, list) else value
