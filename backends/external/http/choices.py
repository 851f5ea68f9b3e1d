"""Turns the chunks of one choice into deltas."""

import math
import secrets
from collections.abc import Iterator
from itertools import zip_longest
from typing import Final

from backends.external.http import wire
from backends.external.http.failures import Failures
from backends.protocol import worker_pb2 as pb

# Finish reasons which say that the reply is not the model's whole answer.
_FAILED: Final = ("abort", "error", "content_filter")


class ChoiceReader:
    def __init__(self, index: int, job: pb.Generate, failures: Failures) -> None:
        self._index, self._alternatives, self._failures = index, job.top_logprobs, failures
        self._wants_logprobs = job.HasField("top_logprobs")
        # The server's index and id of the latest call.
        self._call: tuple[int | None, str | None] = (None, None)
        self.call_count = 0
        self.has_text = self.has_logprobs = False
        self.finish_reason = self.stop_string = ""

    def read(self, choice: wire.Choice) -> pb.Delta | None:
        """None if the chunk adds nothing."""
        if self.finish_reason:
            return None
        said = choice.delta or wire.Delta()
        delta = pb.Delta(
            text=choice.text or said.content or said.refusal or "",
            reasoning=said.reasoning_content or said.reasoning or "",
            tool_calls=map(self._piece_of, said.tool_calls or ()),
            logprobs=self._logprobs(choice.logprobs) if choice.logprobs and self._wants_logprobs else (),
        )
        self.has_text |= bool(delta.text)
        self.has_logprobs |= bool(delta.logprobs)
        if choice.finish_reason in _FAILED:
            raise self._failures.broken(f"ended its reply early, with the reason {choice.finish_reason}")
        if choice.finish_reason:
            ended = "tool_calls" if self.call_count else "stop"
            self.finish_reason = delta.finish_reason = "length" if choice.finish_reason == "length" else ended
            delta.stop_string = (
                choice.stop_reason if isinstance(choice.stop_reason, str) else self.stop_string
            )
        if not delta.ByteSize():
            return None
        delta.choice = self._index
        return delta

    def _piece_of(self, call: wire.ToolCall) -> pb.ToolCallDelta:
        function, (index, call_id) = call.function or wire.Function(), self._call
        # Some servers give every call the index 0, and some repeat the id and the name in each piece.
        if self.call_count and call.index in (None, index) and (call.id or None) in (None, call_id):
            return pb.ToolCallDelta(index=self.call_count - 1, arguments=function.arguments or "")
        if not function.name:
            raise self._failures.broken("sent a tool call without a name, or mixed the pieces of two calls")
        self._call = call.index, call.id
        self.call_count += 1
        return pb.ToolCallDelta(
            index=self.call_count - 1,
            id=call.id or f"call_{secrets.token_hex(12)}",
            name=function.name,
            arguments=function.arguments or "",
        )

    def _logprobs(self, logprobs: wire.Logprobs) -> Iterator[pb.TokenLogprob]:
        for entry in logprobs.content or ():
            token = _token(entry)
            token.alternatives.extend(map(_token, (entry.top_logprobs or [])[: self._alternatives]))
            yield token
        columns = logprobs.tokens or (), logprobs.token_logprobs or (), logprobs.top_logprobs or ()
        for text, logprob, others in zip_longest(*columns):
            likeliest = sorted((others or {}).items(), key=lambda item: -item[1])[: self._alternatives]
            alternatives = [
                pb.TokenLogprob(piece=other.encode(), logprob=value) for other, value in likeliest
            ]
            yield pb.TokenLogprob(piece=(text or "").encode(), logprob=logprob, alternatives=alternatives)


def _token(entry: wire.Logprob) -> pb.TokenLogprob:
    piece = entry.token.encode() if entry.piece is None else bytes(entry.piece)
    # JSON has no infinity, so llama-server writes null.
    logprob = -math.inf if entry.logprob is None else entry.logprob
    return pb.TokenLogprob(token=entry.id, piece=piece, logprob=logprob)
