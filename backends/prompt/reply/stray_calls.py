"""Finds calls that a model wrote out of place: inside a thought, or without their opening tag."""

from collections.abc import Sequence
from dataclasses import replace

from backends.prompt.formats import BARE_JSON, CallFormat, Tags
from backends.prompt.plan import ReplyPlan
from backends.prompt.reply.calls import CallParser, Output
from backends.prompt.reply.scanner import Parse, Scanner, Sink, is_whole_json


class HeldCalls:
    """An output that keeps calls until it is known whether they count."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, list[str]]] = []

    def reasoning(self, text: str) -> None:
        pass

    def text(self, text: str) -> None:
        pass

    def call(self, name: str) -> None:
        self.calls.append((name, []))

    def arguments(self, text: str) -> None:
        self.calls[-1][1].append(text)

    def are_valid(self, plan: ReplyPlan) -> bool:
        return all(name in plan.tools and is_whole_json("".join(pieces)) for name, pieces in self.calls)

    def release(self, out: Output, plan: ReplyPlan) -> None:
        for name, pieces in self.calls if plan.parallel else self.calls[:1]:
            out.call(name)
            out.arguments("".join(pieces))


class ThoughtFilter:
    """Passes a thought on to `sink`, but holds back the calls that it ends with."""

    def __init__(self, plan: ReplyPlan, sink: Sink) -> None:
        self.held = HeldCalls()
        self._plan = plan
        self._sink = sink
        self._scan = Scanner()
        self._run = self._read()

    def feed(self, text: str) -> None:
        self._scan.text += text
        next(self._run, None)

    def finish(self) -> str:
        """The text of the held calls, which is part of the thought if they turn out to be a mention."""
        self._scan.ended = True
        next(self._run, None)
        return self._scan.text[self._scan.position :]

    def _read(self) -> Parse[None]:
        scan, plan = self._scan, self._plan
        rows = {row.trigger: row for row in reversed(plan.formats) if row.trigger}
        while trigger := (yield from scan.until(list(rows), self._sink)):
            start = scan.position = scan.position - len(trigger)
            held = HeldCalls()
            found = yield from CallParser(scan, held, plan.tools, False, True).section(rows[trigger])
            is_last = found and not (yield from scan.next_visible())
            if is_last and held.are_valid(plan):
                self.held, scan.position = held, start
                return
            scan.position = start + len(trigger)
            self._sink(trigger)


def untagged_formats(formats: Sequence[CallFormat]) -> list[CallFormat]:
    """The model's format as it looks without its first marker, where the rest can be told from text."""
    row = formats[0]
    if row.after_name is None:
        start = f'{{"{row.name_key}"'
        return [replace(row, open=start, mark="")] if row.mark and row.call_close.strip() else []
    if row.open and row.mark:
        return [replace(row, open="")]
    if row.before_name.startswith("<") and isinstance(row.arguments, Tags):
        inner, _, outer = row.call_close.partition("\n")
        return [replace(row, mark=row.before_name, before_name="", call_close=inner, close=outer)]
    return []


def untagged_calls(
    scan: Scanner, calls: CallParser, row: CallFormat, plan: ReplyPlan, out: Output
) -> Parse[bool]:
    """Read calls in one of `untagged_formats`. With no tag to vouch for it, a call needs more evidence."""
    start = scan.position
    if row.after_name is None:
        held = HeldCalls()
        bare = replace(BARE_JSON, name_key=row.name_key, arguments_key=row.arguments_key)
        found = yield from CallParser(scan, held, plan.tools, False, True).section(bare)
        if not (found and held.are_valid(plan) and (yield from scan.skip(row.call_close))):
            return False
        held.release(out, plan)
        return True
    after_name = row.after_name.partition("{id}")[0]
    yield from scan.skip(row.mark + row.before_name)
    name = yield from scan.before(("\n", " ", after_name[:1] or "<"))
    if name not in plan.tools or not (yield from scan.skip(after_name)):
        return False
    if isinstance(row.arguments, Tags) and (yield from scan.next_visible()) not in ("{", row.call_close[:1]):
        return False
    scan.position = start
    return (yield from calls.section(row))
