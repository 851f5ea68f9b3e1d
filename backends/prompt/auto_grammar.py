"""Grammars for calls to tools that are not `strict`, under `tool_choice: auto`.

The model chose to call, so these keep to its habits: its own notation, and arguments in any order. What a
grammar cannot hold in that notation is left looser, and noted.
"""

from collections.abc import Collection
from functools import cached_property
from typing import Any, Final

from backends.errors import WorkerError
from backends.prompt.argument_rules import Tag, plain_object, spellings
from backends.prompt.constraint.schema import Schema
from backends.prompt.formats import GEMMA_QUOTE, CallFormat, Elements, Tags
from backends.prompt.grammar import GrammarWriter
from backends.prompt.grammar_rules import ANY_TEXT, SpecialTokens
from backends.prompt.plan import ReplyPlan
from backends.prompt.reply.arguments import dump, types_of

# A parametric rule of llguidance has this many bits to remember which arguments were given.
_MAX_UNORDERED: Final = 64
_KEY: Final = r"/[\w.$-]{1,128}/"
_GAP: Final = r"/[ \n]{1,16}/?"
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
            kind = f'({self._literal("<|constrain|>")} " "?)? "json"? {self._literal("<|message|>")}'
            return f'{dump("." + name)} " "? {channel} {kind} {arguments}'
        if row.after_name is None and not row.name_key:
            return f'{dump(dump(name))} ":" {_GAP} {arguments}'
        if row.after_name is None:
            keys = " | ".join(map(dump, map(dump, dict.fromkeys((row.arguments_key, "arguments")))))
            return f'":" {_GAP} {dump(dump(name))} "," {_GAP} ({keys}) ":" {_GAP} {arguments}'
        # The reader passes a marker before the whitespace that it ends with is written.
        gap = _GAP if (row.open + row.mark)[-1:].isspace() and not row.before_name else ""
        end = dump(row.call_close) if row.arguments == "python" else ""
        return f"{gap} {self._head(row, name)} {arguments} {end}"

    def _call(self, row: CallFormat, name: str) -> str:
        if name in self._plan.call_schemas:
            return super()._call(row, name)
        return self._around(row, name, self._arguments(row, name))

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
        keys = sorted(
            (key for key in properties if properties[key] is not False), key=lambda key: key not in required
        )
        schemas: dict[str, Any] = {
            key: properties[key] if isinstance(properties[key], dict) else {} for key in keys
        }
        if isinstance(tags := row.arguments, Tags):
            choices = [self._loose_tags(tags, name, key, schemas[key], shared) for key in keys]
            return self._tags_in_any_order(row, tags, choices, len(set(keys) & set(required)))
        members = {key: self._member(row, name, key, schemas[key], shared) for key in keys}
        if isinstance(row.arguments, Elements):
            return f"{self._unordered(members, required, '')} {self._literal(row.arguments_end)}"
        inner = self._unordered(members, required, dump("," if row.arguments == "gemma" else ", "))
        return inner if row.arguments == "python" else f'"{{" {inner} "}}"'

    def _unordered(self, members: dict[str, str], required: list[str], separator: str) -> str:
        rules = [self._rule(members[key]) for key in sorted(members, key=lambda key: key not in required)]
        return self._any_order(rules, len(members.keys() & required), separator)

    def _members(self, members: dict[str, str], required: list[str], separator: str) -> str:
        if len(members) > _MAX_UNORDERED:
            return super()._members(members, required, separator)
        return self._unordered(members, required, separator)

    def _tags_in_any_order(self, row: CallFormat, tags: Tags, choices: list[list[Tag]], required: int) -> str:
        """Like `_any_order`, where each argument ends with the start of the next or the end of the call."""
        more = [self._tag_through(row, tags, ways, tags.open) for ways in choices]
        last = [self._tag_through(row, tags, ways, row.arguments_end) for ways in choices]
        rest, count, options = f"r{len(self._rules)}", len(choices), []
        for bit in range(count):
            unused = f"bit_clear({bit})"
            has_room = f"bit_count_lt([0:{count}], {count - 1})"
            options.append(f"{more[bit]} {rest}::set_bit({bit}) %if and({unused}, {has_room})")
            is_whole = f"and({unused}, bit_count_ge([0:{required}], {required - (bit < required)}))"
            options.append(f"{last[bit]} %if {is_whole if required else unused}")
        first = self._rule(" | ".join(options), "::_ ") + "::0x0" if options else ""
        return self._first_tag(row, tags, first, not required)

    def _parameters(self, name: str) -> dict[str, Any]:
        try:
            schema = None if name in self._loose else Schema(self._plan.tools[name], "tools", checks=False)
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
        if row.arguments == "json":
            return f"{dump(dump(key) + ': ')} {self._json({**schema, **shared})}"
        if row.arguments == "python":
            return self._keyword(key, schema, shared)
        if not isinstance(elements := row.arguments, Elements):
            return f"{dump(key + ':')} {self._gemma_value(name, schema, shared)}"
        if (element := self._element(elements, key, schema, shared)) is None and schema:
            self.loosened.add(name)
        return element or str(self._element(elements, key, _STRING, shared))

    def _loose_tags(self, tags: Tags, name: str, key: str, schema: Any, shared: dict[str, Any]) -> list[Tag]:
        if not (choices := self._tags(tags, key, schema, shared)):
            if schema:
                self.loosened.add(name)
            choices = self._tags(tags, key, _STRING, shared)
        if schema == {"type": "boolean"} and not tags.json_middle:
            # Some templates print Python's values.
            heads = [key + spelling.middle for spelling in spellings(tags)]
            choices += [Tag(self._literal(f"{head}{value}")) for head in heads for value in (True, False)]
        elif tags.json_middle and not types_of(schema, shared).isdisjoint({"any", "null"}):
            choices += self._tags(tags, key, {"type": _NOT_STRING}, shared)
        return choices

    def _any_arguments(self, row: CallFormat) -> str:
        if isinstance(row.arguments, Elements):
            return self._text_through(row.arguments_end)
        if row.arguments == "python":
            member = self._rule(f'{_KEY} "=" {self._json({})}')
            return f'({member} (", " {member})*)?'
        if not isinstance(tags := row.arguments, Tags):
            return self._any_gemma[0]
        middles = [spelling.middle for spelling in spellings(tags)]
        middles += [tags.json_middle.replace("{type}", kind) for kind in _NOT_STRING if tags.json_middle]
        middle = " | ".join(map(self._literal, dict.fromkeys(middles)))
        ways = [Tag(f"{_KEY} ({middle})", is_raw=True)]
        more, last = (self._tag_through(row, tags, ways, end) for end in (tags.open, row.arguments_end))
        return self._first_tag(row, tags, f"{more}* {last}", can_end=True)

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
