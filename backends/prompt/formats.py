"""How each family of models writes tool calls. Parsers and grammars both read this table."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any, Final, Literal


@dataclass(frozen=True, slots=True)
class Tags:
    """One argument as `open KEY middle VALUE close`, with strings written raw.

    Raw text may spell `close`, so that ends a value only before the next argument or the end of the call.
    """

    open: str
    middle: str
    close: str
    # Takes the place of `middle` before a value that is not a string. `{type}` stands for its JSON type.
    json_middle: str = ""
    # A string may stand in a CDATA section.
    cdata: bool = False


@dataclass(frozen=True, slots=True)
class Elements:
    """Arguments as nested XML elements named by their keys, or `item` in a list. `prefix` leads each tag."""

    prefix: str


@dataclass(frozen=True, slots=True)
class CallFormat:
    """Calls as `open (mark BODY call_close, joined by separator) close`.

    The body is one JSON object, or, with `after_name`, `before_name NAME after_name ARGUMENTS`. Around
    the name, `{id}` stands for a short id that the model makes up, and `{name}` for the name again.
    """

    name: str
    open: str = ""
    mark: str = ""
    before_name: str = ""
    after_name: str | None = None
    arguments: Tags | Elements | Literal["json", "gemma", "python"] = "json"
    call_close: str = ""
    separator: str = ""
    close: str = ""
    # The JSON objects stand in one JSON list.
    listed: bool = False
    # Empty if the name is the object's only key.
    name_key: str = "name"
    arguments_key: str = "arguments"
    parallel: bool = True
    # Where calls are messages of their own: what ends a message of text, and is left out if there is none.
    after_text: str = ""

    @property
    def trigger(self) -> str:
        """What tells a call from text. Empty for bare JSON, which counts only at the start of a reply."""
        return (self.after_text + (self.open or self.mark)).strip()

    @property
    def arguments_end(self) -> str:
        """The start of `call_close`, where it takes that to tell that the last argument has ended."""
        return self.call_close.split()[0] if isinstance(self.arguments, Tags | Elements) else ""

    @property
    def literals(self) -> list[str]:
        parts = [self.open, self.mark, self.before_name, self.after_name or "", self.call_close, self.close]
        parts += [self.separator, self.after_text]
        if isinstance(tags := self.arguments, Tags):
            parts += [tags.open, tags.middle, tags.close]
        return [*parts, GEMMA_QUOTE] if self.arguments == "gemma" else parts

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """Spell calls for a template that cannot. In place of tags goes JSON, which every parser takes."""
        bodies = [self.mark + self._body(name, arguments) + self.call_close for name, arguments in calls]
        joined = f"[{', '.join(bodies)}]" if self.listed else self.separator.join(bodies)
        return self.open + joined + self.close

    def around_name(self, name: str) -> tuple[str, str]:
        return self.before_name, (self.after_name or "").replace("{name}", name)

    def _body(self, name: str, arguments: Any) -> str:
        if self.after_name is None:
            call = (
                {self.name_key: name, self.arguments_key: arguments} if self.name_key else {name: arguments}
            )
            return json.dumps(call, ensure_ascii=False)
        head = name.join(self.around_name(name)).replace("{id}", "0")
        if self.arguments == "python":
            pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())
            return head + ", ".join(pairs)
        return head + json.dumps(arguments, ensure_ascii=False)

    def appears_in(self, rendered: str, name: str, key: str) -> bool:
        """Whether `rendered` has a call of `name`, whose first argument is `key`, in this format."""
        lead = self.open + ("[" if self.listed else "") + self.mark
        if self.after_name is None:
            signs = [lead + "{", f'"{self.name_key}":"{name}","{self.arguments_key}":']
        else:
            head = lead + name.join(self.around_name(name))
            if isinstance(self.arguments, Tags):
                signs = [head, self.arguments.open + key + self.arguments.middle]
            elif isinstance(self.arguments, Elements):
                signs = [f"{head}{self.arguments.prefix}<{key}>"]
            else:
                signs = [head + (f"{key}=" if self.arguments == "python" else "{")]
        patterns = (re.escape(_squeeze(sign)).replace(r"\{id\}", r"\w*") for sign in signs)
        return all(re.search(pattern, _squeeze(rendered)) for pattern in patterns)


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
_DEEPSEEK_R1: Final = replace(
    _DEEPSEEK,
    name="deepseek-r1",
    before_name="function<｜tool▁sep｜>",
    after_name="\n```json\n",
    call_close="\n```<｜tool▁call▁end｜>",
    separator="\n",
)
_LFM2: Final = CallFormat(
    "lfm2",
    open="<|tool_call_start|>[",
    after_name="(",
    arguments="python",
    call_close=")",
    separator=", ",
    close="]<|tool_call_end|>",
)
_MINIMAX_PREFIX: Final = "]<]minimax[>["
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

# The first row that a template's own rendering of a call matches is the model's format. With no
# match, the markers are read from that rendering, so only a format of an unusual shape needs a new row.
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
    _DEEPSEEK_R1,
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
    _LFM2,
    CallFormat(
        "minimax-m3",
        open=f"{_MINIMAX_PREFIX}<tool_call>\n",
        mark=f'{_MINIMAX_PREFIX}<invoke name="',
        after_name='">',
        arguments=Elements(_MINIMAX_PREFIX),
        call_close=f"{_MINIMAX_PREFIX}</invoke>\n",
        close=f"{_MINIMAX_PREFIX}</tool_call>",
    ),
    CallFormat(
        "kimi-k3",
        open="<|close|>response<|sep|><|open|>tools<|sep|>",
        mark='<|open|>call tool="',
        after_name='" index="{id}"<|sep|>',
        arguments=Tags(
            '<|open|>argument key="',
            '" type="string"<|sep|>',
            "<|close|>argument<|sep|>",
            '" type="{type}"<|sep|>',
        ),
        call_close="<|close|>call<|sep|>",
        close="<|close|>tools<|sep|><|close|>message<|sep|>",
    ),
    CallFormat(
        "minicpm5",
        mark='<function name="',
        after_name='">',
        arguments=Tags('<param name="', '">', "</param>", cdata=True),
        call_close="</function>",
        separator="\n",
    ),
    CallFormat(
        "command-r-plus",
        open="Action:\n```json\n",
        close="```",
        listed=True,
        name_key="tool_name",
        arguments_key="parameters",
    ),
    CallFormat(
        "muse",
        mark=" to=",
        after_name='<|message|><atem:function_calls>\n<atem:invoke name="{name}">\n',
        arguments=Tags('<atem:parameter name="', '">', "</atem:parameter>\n"),
        call_close="</atem:invoke>\n</atem:function_calls>",
        separator="<|eom|><|start|>assistant",
        after_text="<|eom|><|start|>assistant",
    ),
    CallFormat(
        "inkling",
        after_name='<|content_invoke_tool_json|>{"name":"{name}","args":',
        call_close="}",
        separator="<|end_message|><|message_model|>",
        close="<|end_message|>",
        after_text="<|end_message|><|message_model|>",
    ),
    CallFormat(
        "solar",
        open="<|tool_calls|>",
        mark="<|tool_call:begin|>",
        before_name="{id}<|tool_call:name|>",
        after_name="<|tool_call:args|>",
        call_close="<|tool_call:end|>",
        after_text="<|end|><|begin|>assistant",
    ),
)
LLAMA_3: Final = replace(BARE_JSON, name="llama-3", arguments_key="parameters", parallel=False)
# For templates whose rendering does not show the format: a phrase of the source, and the format it means.
FORMATS_BY_SOURCE: Final = {
    "List of tools: <|tool_list_start|>[": _LFM2,
    "List of tools: [": _LFM2,
    "<|tool_call|> followed by a JSON list": CallFormat("granite-3", open="<|tool_call|>", listed=True),
    "<｜tool▁call▁begin｜>' + tool['type']": _DEEPSEEK_R1,
    ">>>${recipient}": CallFormat("functionary-3.2", after_name="\n", separator=">>>", after_text=">>>"),
}
