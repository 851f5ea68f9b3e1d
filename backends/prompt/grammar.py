"""The llguidance grammar of a whole reply: any thinking, then a constrained answer or tool calls."""

from dataclasses import replace
from typing import Final

from backends.prompt.argument_rules import TAG_GAP, ArgumentRules
from backends.prompt.constraint.gbnf_lark import gbnf_to_lark
from backends.prompt.constraint.schema import Schema
from backends.prompt.formats import CallFormat, Tags
from backends.prompt.grammar_rules import ANY_TEXT, SpecialTokens, without
from backends.prompt.plan import ReplyPlan
from backends.prompt.reply.arguments import dump
from backends.prompt.thinking import HARMONY_FINAL

# A small model that must call a tool can otherwise go on calling until the context is full.
MAX_CALLS: Final = 16


class GrammarWriter(ArgumentRules):
    def __init__(self, plan: ReplyPlan, special: SpecialTokens) -> None:
        super().__init__(special)
        self._plan = plan

    def write(self) -> str:
        plan = self._plan
        choices = [self._calls(plan.formats[0])] if plan.formats else []
        if not plan.must_call:
            final = self._literal(HARMONY_FINAL) if plan.harmony and not plan.continues else ""
            choices.append(f"{final} {self._literal(plan.answer.open)} {self._answer()}")
        return self._grammar(f"{self._thought()} {self._rule(' | '.join(choices))}")

    def _thought(self) -> str:
        plan = self._plan
        if plan.thinking is None:
            return ""
        close, gap = plan.thinking.close, '"\\n"? "\\n"?'
        if plan.harmony:
            close, gap = "<|end|>", self._literal(close.removeprefix("<|end|>"))
        rest = f"{self._text_through(close)} {gap}"
        return rest if plan.thinking_open else f"({self._literal(plan.thinking.open)} {rest})?"

    def _answer(self) -> str:
        plan = self._plan
        if isinstance(plan.constraint, Schema):
            return self._json(plan.constraint.enforced)
        if plan.constraint is not None:
            lark = gbnf_to_lark(plan.constraint, self._special.ids, plan.param)
            self._others.append({"name": "gbnf", "lark_grammar": lark})
            return "@gbnf"
        if plan.harmony:
            return self._lexeme(f"{ANY_TEXT} & {without('<|end|>')}")
        trigger = plan.formats[0].trigger
        text = self._lexeme(f"{ANY_TEXT} & " + (without(trigger) if trigger else r"~/\s*\{(?s:.*)/"))
        return " ".join([text, *(f"({self._literal(closer)})?" for closer in plan.answer.closers)])

    def _calls(self, row: CallFormat) -> str:
        plan = self._plan
        if row.after_text:
            # The lexer cannot go back, and the mark may also begin a thought or an answer.
            row = replace(row, mark="", before_name=row.mark + row.before_name)
        call = self._rule(" | ".join(self._call(row, name) for name in plan.callable))
        again = f"{self._literal((', ' if row.listed else row.separator) + row.mark)} {call}"
        more = f"({again}){{0,{MAX_CALLS - 1}}}" if plan.parallel and row.parallel else ""
        if more and isinstance(row.arguments, Tags) and not (row.open or row.separator.strip()):
            # Templates with the same tags differ in the line breaks after a call.
            gap = f"{TAG_GAP} {TAG_GAP}"
            more = f"{gap} ({self._literal(row.mark.lstrip())} {call} {gap}){{0,{MAX_CALLS - 1}}}"
        opening = row.open + ("[" if row.listed else "") + row.mark
        if not row.trigger or plan.must_call or plan.harmony or plan.constraint is not None:
            head = self._literal(opening)
        elif row.after_text:
            text = f"{self._literal(plan.answer.open)} {self._text_through(row.after_text)}"
            head = f"({text})? {self._literal(opening)}"
        else:
            rest = opening.lstrip().removeprefix(row.trigger)
            head = f"{self._text_through(row.trigger)} {self._literal(rest)}"
        return f"{head} {call} {more} {self._literal((']' if row.listed else '') + row.close)}"

    def _call(self, row: CallFormat, name: str) -> str:
        schema = self._plan.call_schemas.get(name)
        parameters = schema.enforced if schema else {}
        parameters = {"type": "object", **parameters}
        arguments = self._in_notation(row, parameters)
        if arguments is None:
            arguments = f"{self._json(parameters)} {self._literal(row.arguments_end)}"
        return self._around(row, name, arguments)

    def _around(self, row: CallFormat, name: str, arguments: str) -> str:
        """A call, given the rule for its arguments, which takes in `arguments_end`."""
        if row.after_name is not None:
            rest = row.call_close.removeprefix(row.arguments_end)
            return f"{self._head(row, name)} {arguments} {self._literal(rest)}"
        keys = (
            f"{dump(row.name_key)}: {dump(name)}, {dump(row.arguments_key)}" if row.name_key else dump(name)
        )
        return f"{dump('{' + keys + ': ')} {arguments} {self._literal('}' + row.call_close)}"

    def _head(self, row: CallFormat, name: str) -> str:
        pieces = name.join(row.around_name(name)).split("{id}")
        return " /[a-zA-Z0-9]{1,9}/ ".join(map(self._literal, pieces))
