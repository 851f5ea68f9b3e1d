"""Splits a reply into thinking, text and tool calls."""

import re
from collections.abc import Sequence
from typing import Final

from backends.prompt.formats import CallFormat
from backends.prompt.plan import ReplyPlan
from backends.prompt.reply.calls import CallParser, Output
from backends.prompt.reply.scanner import Parse, Scanner, Sink, discard
from backends.prompt.reply.stray_calls import ThoughtFilter, untagged_calls, untagged_formats

_PYTHON_TAG: Final = "<|python_tag|>"
_RECIPIENT: Final = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class _Trimmed:
    """Holds whitespace back until something visible follows it."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.held = ""

    def __call__(self, text: str) -> None:
        text = self.held + text
        visible = text.rstrip()
        self.held = text[len(visible) :]
        if visible:
            self._sink(visible)


class ReplyParser:
    def __init__(self, plan: ReplyPlan, out: Output) -> None:
        self.thinking = False
        # The reply has had the one call that the request allows.
        self.complete = False
        self._plan = plan
        self._out = out
        self._scan = Scanner()
        self._calls = CallParser(
            self._scan, out, plan.tools, plan.constrained, plan.parallel, plan.call_schemas, self._on_open
        )
        self._call_start: int | None = None
        self._cut_short = False
        self._run = self._harmony() if plan.harmony else self._reply()
        # The prompt may have opened a thought.
        next(self._run, None)

    @property
    def holds_text(self) -> bool:
        """The end of the text may be the start of a marker."""
        return self._scan.position < len(self._scan.text)

    def opened_call(self) -> str | None:
        """What has been written of a call that opened since the last time of asking."""
        start, self._call_start = self._call_start, None
        return None if start is None else self._scan.text[start:].lstrip()

    def feed(self, text: str) -> None:
        self._scan.text += text
        next(self._run, None)

    def finish(self, *, cut_short: bool) -> None:
        self._scan.ended, self._cut_short = True, cut_short
        next(self._run, None)

    def _on_open(self, row: CallFormat, position: int) -> None:
        own = self._plan.formats[0]
        if row.after_name is None and own.after_name is None and row.name_key == own.name_key:
            self._call_start = position
        elif row.name == own.name:
            # Without its opening tag, a call is recognised only after `before_name`.
            self._call_start = position - len(own.before_name) + len(row.before_name)

    def _reply(self) -> Parse[None]:
        scan, plan = self._scan, self._plan
        if plan.thinking and (plan.thinking_open or (yield from scan.skip(plan.thinking.open))):
            if plan.formats and not (plan.constrained or plan.call_patterns):
                yield from self._thought_and_calls(plan.thinking.close)
            else:
                yield from self._thought(plan.thinking.close, _Trimmed(self._out.reasoning))
            if plan.constraint is None:
                yield from scan.next_visible()
            else:
                # The grammar allows these two; any more belong to the constrained text.
                yield from scan.take("\n")
                yield from scan.take("\n")
        yield from self._answer_opens()
        if plan.call_patterns:
            yield from self._by_patterns()
        elif plan.formats:
            yield from self._text_and_calls()
        else:
            yield from self._text((), self._out.text)

    def _answer_opens(self) -> Parse[bool]:
        if not (marker := self._plan.answer.open):
            return False
        yield from self._scan.next_visible()
        return (yield from self._scan.take(marker.lstrip()))

    def _text(self, triggers: Sequence[str], sink: Sink) -> Parse[str]:
        """Pass on text up to a trigger, without the markers that close an answer."""
        scan = self._scan
        closers = self._plan.answer.closers if self._plan.constraint is None else ()
        while (found := (yield from scan.until((*triggers, *closers), sink))) in closers:
            # A trigger may begin with a closer.
            for trigger in triggers:
                if trigger.startswith(found) and (yield from scan.take(trigger.removeprefix(found))):
                    return trigger
        return found

    def _thought(self, close: str, sink: Sink) -> Parse[None]:
        self.thinking = True
        yield from self._scan.next_visible()
        yield from self._scan.until((close,), sink)
        self.thinking = False

    def _thought_and_calls(self, close: str) -> Parse[None]:
        """Calls in a thought count only if the reply ends with them. Otherwise they were a draft."""
        reasoning = _Trimmed(self._out.reasoning)
        thought = ThoughtFilter(self._plan, reasoning)
        yield from self._thought(close, thought.feed)
        if not (written := thought.finish()):
            return
        if (yield from self._scan.next_visible()) or self._cut_short:
            reasoning(written)
        else:
            thought.held.release(self._out, self._plan)

    def _text_and_calls(self) -> Parse[None]:
        scan, plan = self._scan, self._plan
        called = yield from self._leading_calls()
        if plan.constraint is not None and not called:
            # What a schema or grammar wrote is content, whatever it spells.
            yield from scan.until((), self._out.text)
            return
        untagged = [] if plan.constrained else untagged_formats(plan.formats)
        marked = [row for row in (*plan.formats, *untagged) if row.trigger]
        text = _Trimmed(self._out.text)
        while not (called and not plan.parallel):
            if called:
                text.held = ""
                yield from scan.next_visible()
            trigger = yield from self._text([row.trigger for row in marked], text)
            if not trigger:
                self._out.text(text.held)
                return
            start = scan.position = scan.position - len(trigger)
            row = next(row for row in marked if row.trigger == trigger)
            if row in untagged:
                called = yield from untagged_calls(scan, self._calls, row, plan, self._out)
            else:
                called = yield from self._calls.section(row)
            if not called:
                scan.position = start + len(row.after_text)
                if row.after_text and (yield from self._answer_opens()):
                    continue
                scan.position = start + len(trigger)
                text(trigger)
        self.complete = True

    def _leading_calls(self) -> Parse[bool]:
        scan, plan = self._scan, self._plan
        start = scan.position
        for row in plan.formats:
            fenced = False
            if not row.trigger and not plan.constrained:
                yield from scan.skip(_PYTHON_TAG)
                fenced = (yield from scan.skip("```json")) or (yield from scan.skip("```"))
            if (yield from self._calls.section(row)):
                # A prompt may have opened the tag that the model now closes.
                for closer in ("```",) if fenced else ("</tool_call>",) if plan.parallel else ():
                    yield from scan.skip(closer)
                return True
            scan.position = start
        return False

    def _by_patterns(self) -> Parse[None]:
        from backends.prompt.reply.regex_calls import find_calls

        assert self._plan.call_patterns is not None
        reply = yield from self._scan.before(())
        text, calls = find_calls(reply, self._plan.call_patterns, self._plan.tools)
        # A pattern may match half of a call, so in a reply that was cut none counts.
        self._out.text(reply if calls and self._cut_short else text)
        for name, arguments in calls if self._plan.parallel else calls[:1]:
            self._out.call(name)
            self._out.arguments(arguments)

    def _harmony(self) -> Parse[None]:
        """A run of messages, each with a header that names its channel and perhaps a tool."""
        scan = self._scan
        while True:
            header = yield from self._harmony_header()
            recipient = _RECIPIENT.search(header)
            if recipient and self._plan.formats:
                self._out.call(recipient[1])
                yield from scan.json_value(self._out.arguments)
                if not self._plan.parallel:
                    self.complete = True
                    return
                yield from scan.until(("<|end|>",), discard)
            elif "analysis" in header:
                yield from self._thought("<|end|>", _Trimmed(self._out.reasoning))
            else:
                yield from scan.until(() if self._plan.constraint else ("<|end|>",), self._out.text)
            if not (yield from scan.peek()):
                return

    def _harmony_header(self) -> Parse[str]:
        scan = self._scan
        start = scan.position
        for opening in ("<|start|>", "<|channel|>", " to="):
            if (yield from scan.take(opening)):
                scan.position = start
                if (yield from scan.until(("<|message|>", "to=functions"), discard)) == "to=functions":
                    self._call_start = scan.position
                    yield from scan.until(("<|message|>",), discard)
                break
        return scan.text[start : scan.position]
