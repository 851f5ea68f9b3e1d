"""Grammars for calls to tools that are not `strict`, under `tool_choice: auto`.

The model chose to call, so these keep to its habits: its own notation, and arguments in any order. What a
grammar cannot hold in that notation is left looser, and noted.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any, Final

from backends.errors import WorkerError
from backends.prompt.constraint.schema import Schema
from backends.prompt.formats import GEMMA_QUOTE, CallFormat, Tags
from backends.prompt.grammar import ANY_TEXT, GrammarWriter, SpecialTokens, plain_object
from backends.prompt.plan import ReplyPlan
from backends.prompt.reply.arguments import dump, types_of

# A parametric rule of llguidance has this many bits to remember which arguments were given.
_MAX_UNORDERED: Final = 64
_KEY: Final = r"/[\w.$-]{1,128}/"
_GAP: Final = r"/[ \n]{1,16}/?"
# The models of one family differ in the line breaks between their tags.
_TAG_GAP: Final = r'"\n"?'
_STRING: Final = {"type": "string"}
_NOT_STRING: Final = ["number", "boolean", "null", "array", "object"]


class AutoGrammarWriter(GrammarWriter):
    """The tools in `loose` take any arguments. `loosened` gathers those whose schema is not fully held."""

    def __init__(self, plan: ReplyPlan, special: SpecialTokens, loose: Collection[str] = ()) -> None:
        super().__init__(plan, special)
        self.loosened: set[str] = set()
        self._loose = loose

    def write_lazy(self) -> str:
        """One call, from where the reader's `opened_call` starts to the end of its arguments."""
        row = self._plan.formats[0]
        calls = " | ".join(self._opened(row, name) for name in self._plan.callable)
        # The last token of a call may run on into what follows it.
        return self._grammar(f"{self._rule(calls)} {ANY_TEXT}")

    def _opened(self, row: CallFormat, name: str) -> str:
        arguments = self._arguments(row, name)
        if self._plan.harmony:
            channel = f'({self._literal("<|channel|>")} ("commentary" | "analysis"))? " "?'
            kind = f'({self._literal("<|constrain|>")})? "json"? {self._literal("<|message|>")}'
            return f'{dump("." + name)} " "? {channel} {kind} {arguments}'
        if row.after_name is None:
            keys = " | ".join(map(dump, map(dump, dict.fromkeys((row.arguments_key, "arguments")))))
            return f'":" {_GAP} {dump(dump(name))} "," {_GAP} ({keys}) ":" {_GAP} {arguments}'
        end = row.call_close.split()[0] if isinstance(row.arguments, Tags) else ""
        return f"{self._head(row, name)} {arguments} {self._literal(end)}"

    def _call(self, row: CallFormat, name: str) -> str:
        if name in self._plan.call_schemas:
            return super()._call(row, name)
        if row.after_name is None:
            head = f"{{{dump(row.name_key)}: {dump(name)}, {dump(row.arguments_key)}: "
            return f"{dump(head)} {self._arguments(row, name)} {self._literal('}' + row.call_close)}"
        return f"{self._head(row, name)} {self._arguments(row, name)} {self._literal(row.call_close)}"

    def _arguments(self, row: CallFormat, name: str) -> str:
        parameters = self._parameters(name)
        plain = plain_object(parameters)
        if row.arguments == "json" and (plain is None or len(plain[0]) > _MAX_UNORDERED):
            return self._json(parameters)
        if plain is None or len(plain[0]) > _MAX_UNORDERED:
            if parameters != {"type": "object"}:
                self.loosened.add(name)
            return self._any_arguments(row)
        properties, required, shared = plain
        members = [
            self._rule(self._member(row, name, key, properties[key], shared))
            for key in sorted(properties, key=lambda key: key not in required)
            if properties[key] is not False
        ]
        count = sum(properties[key] is not False for key in set(required))
        if isinstance(row.arguments, Tags):
            return f"{self._any_order(members, count, '')} {_TAG_GAP}"
        if row.arguments == "gemma":
            return '"{" ' + self._any_order(members, count, '","') + ' "}"'
        return f'"{{" {self._any_order(members, count, dump(", "))} "}}"'

    def _parameters(self, name: str) -> dict[str, Any]:
        try:
            schema = None if name in self._loose else Schema(self._plan.tools[name], "tools")
        except WorkerError:
            schema = None
        if schema is None or schema.deferred:
            self.loosened.add(name)
        return {**(schema.enforced if schema else {}), "type": "object"}

    def _any_order(self, members: list[str], required: int, separator: str) -> str:
        """Each member at most once, and each of the first `required` for certain."""
        if not members:
            return ""
        rest = f"r{len(self._rules)}"
        ends = f'"" %if is_ones([0:{required}])' if required else '""'
        more = (
            f"{separator} {member} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(members)
        )
        self._rule(" | ".join([ends, *more]), "::_ ")
        first = self._rule(
            " | ".join(f"{member} {rest}::{1 << bit:#x}" for bit, member in enumerate(members))
        )
        return first if required else f"{first}?"

    def _member(self, row: CallFormat, name: str, key: str, schema: Any, shared: dict[str, Any]) -> str:
        schema = schema if isinstance(schema, dict) else {}
        if row.arguments == "json":
            return f"{dump(dump(key) + ': ')} {self._json({**schema, **shared})}"
        if not isinstance(tags := row.arguments, Tags):
            return f"{dump(key + ':')} {self._gemma_value(name, schema, shared)}"
        choices = []
        for spelling in _spellings(tags):
            if (tag := self._tag(spelling, key, schema, shared)) is None:
                if schema:
                    self.loosened.add(name)
                tag = self._tag(spelling, key, _STRING, shared)
            choices.append(tag)
            if schema == {"type": "boolean"} and not tags.json_middle:
                # Some templates print Python's values.
                head = spelling.open + key + spelling.middle
                choices += [self._literal(f"{head}{value}{tags.close}") for value in (True, False)]
            elif tags.json_middle and not types_of(schema, shared).isdisjoint({"any", "null"}):
                choices.append(self._tag(spelling, key, {"type": _NOT_STRING}, shared))
        return f"{_TAG_GAP} ({' | '.join(map(str, choices))})"

    def _any_arguments(self, row: CallFormat) -> str:
        if not isinstance(tags := row.arguments, Tags):
            return self._any_gemma[0]
        middles = [spelling.middle for spelling in _spellings(tags)] + [tags.json_middle] * bool(
            tags.json_middle
        )
        middle = " | ".join(map(self._literal, middles))
        return (
            f"({_TAG_GAP} {self._literal(tags.open)} {_KEY} ({middle}) {self._raw_value(tags)})* {_TAG_GAP}"
        )

    def _gemma_value(self, name: str, schema: dict[str, Any], shared: dict[str, Any]) -> str:
        types, quote = types_of(schema, shared), self._literal(GEMMA_QUOTE)
        if types <= {"integer", "number", "boolean", "null"}:
            return self._json({**schema, **shared})
        if types == {"string"} and schema.get("enum"):
            values = (self._literal(f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}") for value in schema["enum"])
            return f"({' | '.join(values)})"
        if schema not in (_STRING, {}):
            self.loosened.add(name)
        return f"{quote} {self._text_through(GEMMA_QUOTE)}" if types == {"string"} else self._any_gemma[1]

    @cached_property
    def _any_gemma(self) -> tuple[str, str]:
        """The rules for any object and any value."""
        text = f"{self._literal(GEMMA_QUOTE)} {self._text_through(GEMMA_QUOTE)}"
        scalar = self._json({"type": ["number", "boolean", "null"]})
        member = f'({_KEY} | {text}) ":" gemma_value'
        self._rules += [
            f'gemma_object: "{{" ({member} ("," {member})*)? "}}"',
            f'gemma_value: gemma_object | "[" (gemma_value ("," gemma_value)*)? "]" | {text} | {scalar}',
        ]
        return "gemma_object", "gemma_value"


def _spellings(tags: Tags) -> list[Tags]:
    return list(dict.fromkeys([tags, replace(tags, middle=tags.middle.replace("><", ">\n<"))]))
