"""One choice's bytes to deltas: whole characters, then the parser, stop strings and edits."""

import codecs
import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Final

from backends.errors import WorkerError
from backends.prompt.plan import ReplyPlan
from backends.prompt.reply.edits import edits_for
from backends.prompt.reply.lines import LineLimiter
from backends.prompt.reply.parser import ReplyParser
from backends.prompt.reply.scanner import find_marker, is_whole_json
from backends.prompt.thinking import HARMONY_FINAL, HARMONY_THINKING
from backends.protocol import worker_pb2 as pb

_GRACE_TOKENS: Final = 8
_Decoder: Final = codecs.getincrementaldecoder("utf-8")
# As much of a JSON string as can be decoded: no half of an escape or of a surrogate pair.
_MESSAGE: Final = re.compile(
    r'"message"\s*:\s*"((?:[^"\\]|\\[^u]|\\ud[89ab]..\\u....|\\u(?!d[89a-f])[0-9a-f]{4})*)', re.IGNORECASE
)


class ByteReader:
    """Stop strings and edits apply to the text only, so that they never cut a thought or a call in two."""

    def __init__(self, plan: ReplyPlan) -> None:
        self.reasoning_tokens = 0
        self._plan = plan
        self._decoder = _Decoder("replace")
        self._parser = ReplyParser(plan, self)
        self._edits = edits_for(plan.edits, plan.stream) if plan.edits else []
        self._lines = LineLimiter(plan.line_limits) if plan.line_limits else None
        self._deltas: list[pb.Delta] = []
        self._maybe_stop = ""
        self._stop_string = ""
        self._said: list[str] = []
        self._calls: list[tuple[str, list[str]]] = []
        # The arguments of a call to the no-action tool, and how much of its message has gone out.
        self._answer: str | None = None
        self._answered = 0
        self._is_cut = False

    @property
    def tool_format(self) -> str:
        return self._plan.tool_format

    @property
    def stopped(self) -> bool:
        return bool(self._stop_string) or self._parser.complete or self._at_line_limit

    @property
    def _at_line_limit(self) -> bool:
        return self._lines is not None and self._lines.reached and not self._stop_string

    def feed_bytes(self, data: bytes) -> Sequence[pb.Delta]:
        try:
            if text := self._decoder.decode(data):
                self._parser.feed(text)
        except TimeoutError:
            raise _slow_pattern() from None
        self.reasoning_tokens += self._parser.thinking
        deltas, self._deltas = self._deltas, []
        return deltas

    def finish(self, *, cut_short: bool) -> Sequence[pb.Delta]:
        """Raises WorkerError if the reply breaks a schema keyword that the grammar could not enforce."""
        # The bytes of a character that the limit cut off are dropped, not shown as a replacement mark.
        self._is_cut = cut_short and not self.stopped
        try:
            self._parser.finish(cut_short=self._is_cut)
            self._say(self._maybe_stop, final=True)
        except TimeoutError:
            raise _slow_pattern() from None
        # A model or an external backend may also stop in the middle of a call.
        has_half_call = bool(self._calls) and not is_whole_json("".join(self._calls[-1][1]))
        is_cut = has_half_call or self._at_line_limit or (self._is_cut and not self._stop_string)
        reason = "length" if is_cut else "tool_calls" if self._calls else "stop"
        if reason != "length":
            self._check()
        last = self._delta()
        last.finish_reason, last.stop_string = reason, self._stop_string
        deltas, self._deltas = self._deltas, []
        return deltas

    def reasoning(self, text: str) -> None:
        self._delta(fresh=bool(self._deltas and self._deltas[-1].text)).reasoning += text

    def text(self, text: str) -> None:
        if self._stop_string:
            return
        if self._lines:
            text = self._lines.feed(text)
        if self._plan.stops:
            text = self._maybe_stop + text
            index, self._stop_string = find_marker(text, 0, self._plan.stops)
            text, self._maybe_stop = text[:index], "" if self._stop_string else text[index:]
        self._say(text)

    def call(self, name: str) -> None:
        if self._stop_string or self._is_cut:
            return
        self._say(self._maybe_stop)
        self._maybe_stop = ""
        self._answer, self._answered = "" if name == self._plan.no_action else None, 0
        if self._answer is None:
            self._delta().tool_calls.add(index=len(self._calls), id=f"call_{os.urandom(12).hex()}", name=name)
            self._calls.append((name, []))

    def arguments(self, text: str) -> None:
        # At the end of the text a parser closes what is open, which would make a cut call look whole.
        if self._stop_string or self._is_cut or not text:
            return
        if self._answer is not None:
            self._answer += text
            found = _MESSAGE.search(self._answer)
            message = json.loads(f'"{found[1]}"', strict=False) if found else ""
            self.text(message[self._answered :])
            self._answered = len(message)
            return
        self._calls[-1][1].append(text)
        calls = self._delta().tool_calls
        (calls[-1] if calls else calls.add(index=len(self._calls) - 1)).arguments += text

    def _say(self, text: str, final: bool = False) -> None:
        for edit in self._edits:
            text = edit.feed(text, final)
        if text:
            self._said.append(text)
            self._delta(fresh=bool(self._deltas and self._deltas[-1].tool_calls)).text += text

    def _delta(self, fresh: bool = False) -> pb.Delta:
        """Within a delta the order is reasoning, text, calls; any other order needs a fresh one."""
        if fresh or not self._deltas:
            self._deltas.append(pb.Delta())
        return self._deltas[-1]

    def _check(self) -> None:
        for name, pieces in self._calls:
            if schema := self._plan.call_schemas.get(name):
                schema.check("".join(pieces))
        if self._plan.schema and not self._calls:
            self._plan.schema.check("".join(self._said))


def _slow_pattern() -> WorkerError:
    cause = "A regular expression in the model's config took too long on this reply"
    return WorkerError(
        "template_failed", cause, "Simplify the patterns in `cutstrings`, `extract_regex` or `function`"
    )


class TokenReader(ByteReader):
    """Control tokens are not content: one is read only if the parser or a stop string is looking for it."""

    def __init__(self, plan: ReplyPlan, piece: Callable[[int], bytes], control_ids: frozenset[int]) -> None:
        super().__init__(plan)
        self._piece = piece
        self._control_ids = control_ids
        self._thought_tokens = 0
        self._has_closed_thought = False

    def opened_call(self) -> str | None:
        return self._parser.opened_call()

    def forced_close(self) -> str:
        budget, marks = self._plan.reasoning_budget, self._plan.thinking
        if budget is None or not self._parser.thinking or self._thought_tokens < budget:
            return ""
        marks = HARMONY_THINKING if self._plan.harmony else marks
        assert marks is not None
        # A character or a marker that is half written may be finished, but a run of halves must end.
        is_unfinished = self._decoder.getstate()[0] or self._parser.holds_text
        if is_unfinished and self._thought_tokens < budget + _GRACE_TOKENS:
            return ""
        # A Harmony model that starts to think again is sent to its answer.
        final = HARMONY_FINAL if self._plan.harmony and self._has_closed_thought else ""
        self._has_closed_thought = True
        return marks.padding[:1] + marks.close + final

    def feed(self, token: int) -> Sequence[pb.Delta]:
        self._thought_tokens += self._parser.thinking
        piece = self._piece(token)
        if token in self._control_ids and not self._looks_for(piece.decode(errors="replace")):
            piece = b""
        return self.feed_bytes(piece)

    def _looks_for(self, text: str) -> bool:
        plan = self._plan
        markers = [*plan.stops, *(literal for row in plan.formats for literal in row.literals)]
        markers += [plan.answer.open, *plan.answer.closers]
        if plan.thinking:
            markers += [plan.thinking.open, plan.thinking.close]
        if plan.harmony:
            markers.append("<|start|><|channel|><|constrain|><|message|><|end|>")
        if plan.call_patterns:
            markers += [pattern.replace("\\", "") for pattern in plan.call_patterns.patterns]
        return any(text in marker for marker in markers)
