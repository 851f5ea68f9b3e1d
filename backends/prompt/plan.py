"""What one request allows its reply to be. The grammar and the reader are both built from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from backends.prompt.constraint.schema import Schema
from backends.prompt.formats import CallFormat
from backends.prompt.function_keys import FunctionKeys
from backends.prompt.thinking import AnswerMarks, Thinking
from backends.protocol import worker_pb2 as pb


@dataclass(frozen=True, slots=True)
class ReplyPlan:
    stops: Sequence[str] = ()
    # The config whose edits apply, if any may.
    edits: pb.PromptSpec | None = None
    stream: bool = False
    line_limits: pb.LineLimits | None = None
    # A schema or a GBNF grammar for the text, and the request field that asked for a grammar.
    constraint: Schema | str | None = None
    param: str = ""

    # The marks of a thought that the reply may begin with, and whether the prompt has already opened one.
    thinking: Thinking | None = None
    thinking_open: bool = False
    # The most tokens that the reply may think for.
    reasoning_budget: int | None = None
    harmony: bool = False
    # The prompt ends inside the assistant's answer.
    continues: bool = False
    answer: AnswerMarks = field(default_factory=AnswerMarks)

    # The formats to read calls in. A grammar writes the first.
    formats: Sequence[CallFormat] = ()
    # "native" or "generic", for the receipt of a request with tools.
    tool_format: str = ""
    call_patterns: FunctionKeys | None = None
    # Each tool's parameters, by name.
    tools: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    callable: Sequence[str] = ()
    # The schemas that a grammar holds calls to.
    call_schemas: Mapping[str, Schema] = field(default_factory=dict)
    # No grammar holds the reply, but one holds each call from where it opens.
    lazy: bool = False
    must_call: bool = False
    parallel: bool = True
    # A call of this tool is a reply in words.
    no_action: str | None = None

    @property
    def constrained(self) -> bool:
        return self.constraint is not None or bool(self.call_schemas)

    @property
    def schema(self) -> Schema | None:
        return self.constraint if isinstance(self.constraint, Schema) else None
