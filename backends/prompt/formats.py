"""How each family of models writes tool calls and thinking. Parsers and grammars both read these tables."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any, Final, Literal


@dataclass(frozen=True, slots=True)
class Tags:
    """One argument as `open KEY middle VALUE close`, with strings written raw."""

    open: str
    middle: str
    close: str
    # Takes the place of `middle` before a value that is not a string.
    json_middle: str = ""


@dataclass(frozen=True, slots=True)
class CallFormat:
    """Calls as `open (mark BODY call_close, joined by separator) close`.

    The body is one JSON object, or, with `after_name`, `before_name NAME after_name ARGUMENTS`.
    """

    name: str
    open: str = ""
    mark: str = ""
    before_name: str = ""
    # `{id}` stands for a short id that the model makes up.
    after_name: str | None = None
    arguments: Tags | Literal["json", "gemma"] = "json"
    call_close: str = ""
    separator: str = ""
    close: str = ""
    # The JSON objects stand in one JSON list.
    listed: bool = False
    name_key: str = "name"
    arguments_key: str = "arguments"
    parallel: bool = True

    @property
    def trigger(self) -> str:
        """What tells a call from text. Empty for bare JSON, which counts only at the start of a reply."""
        return (self.open or self.mark).strip()

    @property
    def literals(self) -> list[str]:
        parts = [self.open, self.mark, self.before_name, self.after_name or "", self.call_close, self.close]
        if isinstance(tags := self.arguments, Tags):
            parts += [tags.open, tags.middle, tags.close]
        return [*parts, GEMMA_QUOTE] if self.arguments == "gemma" else parts

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """Spell calls for a template that cannot. Arguments go as JSON, which every parser takes."""
        bodies = [self.mark + self._body(name, arguments) + self.call_close for name, arguments in calls]
        joined = f"[{', '.join(bodies)}]" if self.listed else self.separator.join(bodies)
        return self.open + joined + self.close

    def _body(self, name: str, arguments: Any) -> str:
        if self.after_name is None:
            return json.dumps({self.name_key: name, self.arguments_key: arguments}, ensure_ascii=False)
        head = self.before_name + name + self.after_name.replace("{id}", "0")
        return head + json.dumps(arguments, ensure_ascii=False)

    def appears_in(self, rendered: str, name: str, key: str) -> bool:
        """Whether `rendered` has a call of `name`, whose first argument is `key`, in this format."""
        lead = self.open + ("[" if self.listed else "") + self.mark
        if self.after_name is None:
            signs = [lead + "{", f'"{self.name_key}":"{name}","{self.arguments_key}":']
        else:
            signs = [lead + self.before_name + name + self.after_name.partition("{id}")[0]]
            if isinstance(self.arguments, Tags):
                signs.append(self.arguments.open + key + self.arguments.middle)
            elif "{id}" not in self.after_name:
                signs[0] += "{"
        return all(_squeeze(sign) in _squeeze(rendered) for sign in signs)


def _squeeze(text: str) -> str:
    return re.sub(r"\s+", "", text)


GEMMA_QUOTE: Final = '<|"|>'
BARE_JSON: Final = CallFormat("json", separator="\n")
HERMES: Final = CallFormat("hermes", mark="<tool_call>\n", call_close="\n</tool_call>", separator="\n")
FUNCTION_TAG: Final = CallFormat("function-tag", mark="<function=", after_name=">", call_close="</function>")
# Harmony's calls are messages on a channel, and have a parser of their own. This row serves the grammar.
HARMONY: Final = CallFormat(
    "harmony",
    mark="<|channel|>commentary to=",
    before_name="functions.",
    after_name=" <|constrain|>json<|message|>",
    parallel=False,
)
_QWEN_XML: Final = CallFormat(
    "qwen-xml",
    mark="<tool_call>\n",
    before_name="<function=",
    after_name=">\n",
    arguments=Tags("<parameter=", ">\n", "\n</parameter>\n"),
    call_close="</function>\n</tool_call>",
    separator="\n",
)
_DEEPSEEK: Final = CallFormat(
    "deepseek-v3.1",
    open="<｜tool▁calls▁begin｜>",
    mark="<｜tool▁call▁begin｜>",
    after_name="<｜tool▁sep｜>",
    call_close="<｜tool▁call▁end｜>",
    close="<｜tool▁calls▁end｜>",
)
_DSML: Final = CallFormat(
    "deepseek-v3.2",
    open="<｜DSML｜function_calls>\n",
    mark='<｜DSML｜invoke name="',
    after_name='">\n',
    arguments=Tags(
        '<｜DSML｜parameter name="', '" string="true">', "</｜DSML｜parameter>\n", '" string="false">'
    ),
    call_close="</｜DSML｜invoke>\n",
    close="</｜DSML｜function_calls>",
)

# The first row that a template's own rendering of a call matches is the model's format.
CALL_FORMATS: Final = (
    HERMES,
    _QWEN_XML,
    replace(
        _QWEN_XML,
        name="seed",
        mark="<seed:tool_call>\n",
        arguments=Tags("<parameter=", ">", "</parameter>\n"),
        call_close="</function>\n</seed:tool_call>",
    ),
    CallFormat(
        "glm",
        mark="<tool_call>",
        after_name="",
        arguments=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
        call_close="</tool_call>",
    ),
    CallFormat("mistral-list", open="[TOOL_CALLS]", listed=True),
    CallFormat("mistral-id", mark="[TOOL_CALLS]", after_name="[CALL_ID]{id}[ARGS]"),
    CallFormat("mistral", mark="[TOOL_CALLS]", after_name="[ARGS]"),
    CallFormat(
        "gemma",
        mark="<|tool_call>",
        before_name="call:",
        after_name="",
        arguments="gemma",
        call_close="<tool_call|>",
    ),
    _DEEPSEEK,
    replace(
        _DEEPSEEK,
        name="deepseek-r1",
        before_name="function<｜tool▁sep｜>",
        after_name="\n```json\n",
        call_close="\n```<｜tool▁call▁end｜>",
        separator="\n",
    ),
    _DSML,
    replace(_DSML, name="deepseek-v4", open="<｜DSML｜tool_calls>\n", close="</｜DSML｜tool_calls>"),
    CallFormat(
        "kimi",
        open="<|tool_calls_section_begin|>",
        mark="<|tool_call_begin|>",
        before_name="functions.",
        after_name=":{id}<|tool_call_argument_begin|>",
        call_close="<|tool_call_end|>",
        close="<|tool_calls_section_end|>",
    ),
    CallFormat(
        "minimax",
        open="<minimax:tool_call>\n",
        mark='<invoke name="',
        after_name='">\n',
        arguments=Tags('<parameter name="', '">', "</parameter>\n"),
        call_close="</invoke>\n",
        close="</minimax:tool_call>",
    ),
    CallFormat(
        "command-r",
        open="<|START_ACTION|>",
        close="<|END_ACTION|>",
        listed=True,
        name_key="tool_name",
        arguments_key="parameters",
    ),
    CallFormat("nemotron", open="<TOOLCALL>", close="</TOOLCALL>", listed=True),
    CallFormat("tool-calls-list", open="<tool_calls>", close="</tool_calls>", listed=True),
    CallFormat("tool-calls-lines", open="<tool_calls>\n", separator="\n", close="\n</tool_calls>"),
    FUNCTION_TAG,
    replace(BARE_JSON, name="llama-3", arguments_key="parameters", parallel=False),
)


@dataclass(frozen=True, slots=True)
class Thinking:
    open: str
    close: str
    # The whitespace that the model expects inside an empty thought, and after one.
    padding: str = ""


THINK_TAGS: Final = Thinking("<think>", "</think>", "\n\n")
HARMONY_THINKING: Final = Thinking("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
HARMONY_FINAL: Final = "<|channel|>final<|message|>"
THINKING_FORMATS: Final = (
    THINK_TAGS,
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought\n", "<channel|>"),
    Thinking("<|START_THINKING|>", "<|END_THINKING|>"),
    Thinking("<seed:think>", "</seed:think>"),
    Thinking("<mm:think>", "</mm:think>"),
    Thinking("<think:opensource>", "</think:opensource>"),
)


def is_harmony(template_source: str) -> bool:
    return "<|channel|>" in template_source and "<|message|>" in template_source


def thinking_in(template_source: str) -> Thinking | None:
    if is_harmony(template_source):
        return HARMONY_THINKING
    for row in THINKING_FORMATS:
        if row.close in template_source or row.open in template_source:
            return row
    return None
