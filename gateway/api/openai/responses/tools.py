"""A response's tools. The model gets them as plain functions, and its calls get their declared shape back."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from backends.protocol import worker_pb2 as pb
from gateway.api.common.fields import MAX_TOOLS, invalid, missing
from gateway.api.common.foreign import Foreign, OrForeign
from gateway.api.common.tools import ToolName, make_tool
from gateway.api.http.body import Body
from gateway.api.openai.custom_tools import custom_tool
from gateway.api.openai.responses.built_in import BUILT_IN

TypeName = Annotated[str, Field(max_length=100)]


class InputFormat(Body):
    type: TypeName = "text"
    syntax: str = ""
    definition: str = ""


class Environment(Body):
    type: TypeName = "local"


class Member(Body):
    """A tool that may stand in a namespace."""

    type: Literal["function", "custom", "namespace", "local_shell", "shell", "apply_patch", "tool_search"]
    name: ToolName | None = None
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: InputFormat | None = None
    environment: Environment | None = None
    execution: TypeName = "server"
    defer_loading: bool = False

    @property
    def is_run_by_client(self) -> bool:
        if self.type == "tool_search":
            return self.execution == "client"
        is_local = self.environment is None or self.environment.type == "local"
        return self.type in ("function", "custom") or (self.type in BUILT_IN and is_local)

    def as_function(self, name: str, lead_in: str) -> pb.Tool:
        if built_in := BUILT_IN.get(self.type):
            description = self.description or built_in.description
            return make_tool(name, description, self.parameters or built_in.parameters, strict=False)
        if self.type == "custom":
            shape = self.format or InputFormat()
            return custom_tool(name, lead_in + self.description, shape.syntax, shape.definition)
        return make_tool(name, lead_in + self.description, self.parameters, strict=self.strict)


class Tool(Member):
    tools: list[OrForeign[Member]] = Field([], max_length=MAX_TOOLS, fail_fast=True)

    @property
    def is_offered(self) -> bool:
        return self.type == "namespace" or self.is_run_by_client


Tools = Annotated[list[OrForeign[Tool]], Field(max_length=MAX_TOOLS, fail_fast=True)]


class Identity(NamedTuple):
    """How the client knows a tool. A built-in tool's name is its type."""

    type: str
    name: str
    namespace: str = ""


@dataclass(frozen=True, slots=True)
class _Entry:
    identity: Identity
    function: pb.Tool
    is_deferred: bool


class Toolbox:
    """Gives each tool a name of its own. Adding tools never changes the names that were given before."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._names: dict[Identity, str] = {}
        self._found: set[str] = set()
        self.ignored: list[str] = []

    def add(self, tools: Iterable[Tool | Foreign], path: str, *, found: bool = False) -> list[pb.Tool]:
        """Return the tools as functions. Those that a search `found` are deferred no longer."""
        listed: dict[Identity, tuple[Member, str]] = {}
        for identity, tool, lead_in in self._usable(tools, path):
            if identity in listed and path == "tools":
                raise invalid(
                    f"Two tools are named {identity.name!r}", "Give each tool its own name", param=path
                )
            listed[identity] = tool, lead_in
        # In a clash, a function outside any namespace keeps its name.
        for identity in sorted(listed, key=lambda tool: (bool(tool.namespace), tool.type != "function")):
            if identity not in self._names:
                self._name(identity)
        added = []
        for identity, (tool, lead_in) in listed.items():
            name = self._names[identity]
            added.append(function := tool.as_function(name, lead_in))
            self._entries.setdefault(name, _Entry(identity, function, tool.defer_loading or found))
        if found:
            self._found.update(function.name for function in added)
        return added

    def functions(self, chosen: Collection[str] = ()) -> Iterator[pb.Tool]:
        """A deferred tool waits until it is found or `chosen`, unless the model has no way to search."""
        can_search = Identity("tool_search", "tool_search") in self._names
        for name, entry in self._entries.items():
            # The search's result describes it, so the start of the prompt stays as it was.
            entry.function.deferred = entry.is_deferred and can_search and name not in chosen
            if name in self._found or not entry.function.deferred:
                yield entry.function

    def name_of(self, identity: Identity) -> str:
        """A history may also hold calls of tools that are no longer offered."""
        return self._names.get(identity, identity.name)

    def chosen(self, wanted: Identity) -> list[str]:
        """The names that a `tool_choice` stands for. It need not say the namespace."""
        if wanted in self._names:
            return [self._names[wanted]]
        if wanted.type == "namespace":
            return [name for tool, name in self._names.items() if tool.namespace == wanted.name]
        matches = [name for tool, name in self._names.items() if tool._replace(namespace="") == wanted]
        return matches or ([wanted.name] if wanted.type in ("function", "custom") else [])

    def identity_of(self, name: str) -> Identity:
        entry = self._entries.get(name)
        return entry.identity if entry else Identity("function", name)

    def _name(self, identity: Identity) -> None:
        if len(self._names) == MAX_TOOLS:
            raise invalid(f"The request has more than {MAX_TOOLS} tools", "Offer fewer", param="tools")
        # The bare name comes first, because it is the one that an agent's instructions use.
        qualified = f"{identity.namespace.rstrip('_') or identity.type}__{identity.name}"
        candidates = chain((identity.name, qualified), (f"{qualified}_{number}" for number in count(2)))
        taken = set(self._names.values())
        self._names[identity] = next(name for name in candidates if name not in taken)

    def _usable(self, tools: Iterable[Tool | Foreign], path: str) -> Iterator[tuple[Identity, Member, str]]:
        for index, tool in enumerate(tools):
            where = f"{path}[{index}]"
            if isinstance(tool, Foreign) or tool.type != "namespace":
                yield from ((*found, "") for found in self._identify(tool, "", where))
                continue
            if tool.name is None:
                raise missing(f"{where}.name")
            # Said once, since it can be long.
            about = f": {tool.description}" if tool.description else ""
            for position, member in enumerate(tool.tools):
                for found in self._identify(member, tool.name, f"{where}.tools[{position}]"):
                    yield *found, f"[{tool.name}{about}] "
                    about = ""

    def _identify(
        self, tool: Member | Foreign, namespace: str, path: str
    ) -> Iterator[tuple[Identity, Member]]:
        if isinstance(tool, Foreign) or not tool.is_run_by_client:
            self.ignored.append(f"tools[type={tool.type}]")
        elif tool.type in BUILT_IN:
            yield Identity(tool.type, tool.type), tool
        elif tool.name is None:
            raise missing(f"{path}.name")
        else:
            if tool.format and tool.format.type != "text":
                self.ignored.append("tools[].format")
            yield Identity(tool.type, tool.name, namespace), tool
