"""Reads the markers of an unknown format from what a template writes for known calls and thoughts."""

import json
import re
from dataclasses import replace
from itertools import takewhile
from typing import Any, Final

from backends.prompt.formats import CallFormat, Tags
from backends.prompt.thinking import Thinking

NAME: Final = "probe_tool"
ID: Final = "probe000"
ARGUMENTS: Final = {"probe_key": "probe-value", "probe_more": "probe-last"}
THOUGHT: Final = "probe-thought"
ANSWER: Final = "probe-answer"
# Texts are compared in these pieces, so that a shared `<` or `>` does not split a marker.
_PIECE: Final = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]|\w+|.", re.DOTALL)
# No format spends more on two short calls, and the bound keeps a strange template cheap to probe.
_MAX_CHARS: Final = 4096


def _shared(first: str, second: str, step: int) -> str:
    pairs = zip(_PIECE.findall(first)[::step], _PIECE.findall(second)[::step], strict=False)
    return "".join([piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::step])


def _shared_start(first: str, second: str) -> str:
    return _shared(first, second, 1)


def _shared_end(first: str, second: str) -> str:
    return _shared(first, second, -1)


def _difference(shown: str, plain: str) -> str:
    """What `shown` has in the place of the answer in `plain`."""
    before, _, after = plain.partition(ANSWER)
    shown = shown.removeprefix(_shared_start(shown, before))
    return re.sub(ID + r"\d", "{id}", shown.removesuffix(_shared_end(shown, after)))


def probe_thinking(thought: str, plain: str) -> Thinking | None:
    """From an answer with a thought, and the prompt that asks for an answer. Both follow the question."""
    before, _, rest = thought.partition(THOUGHT)
    close, found, _ = rest.partition(ANSWER)
    if not found or not close.strip() or len(thought) > _MAX_CHARS:
        return None
    opening = before.removeprefix(_shared_start(before, plain))
    if not opening.strip():
        # The prompt has opened the thought itself, with its last marker.
        opening = "".join(_PIECE.findall(before.rstrip())[-1:])
        if opening.strip("<[|>]") not in close:
            return None
    return Thinking(opening.strip(), close.strip()) if opening.strip() else None


def probe_calls(one: str, two: str, plain: str) -> CallFormat | None:
    """From a turn with one call, with two, and with an answer, each from the question to the next one."""
    if ANSWER not in plain or max(map(len, (one, two, plain))) > _MAX_CHARS:
        return None
    one, two = _difference(one, plain), _difference(two, plain)
    if not (shape := _json_shape(one) or _tag_shape(one)):
        return None
    row, body = shape
    head, _, tail = one.partition(body)
    parts = two.split(body)
    row = replace(row, parallel=len(parts) == 3)
    between = parts[1] if row.parallel else tail + head
    if row.after_name is None and head.rstrip().endswith("[") and tail.lstrip().startswith("]"):
        row = replace(row, open=head.rstrip()[:-1], close=tail.lstrip()[1:], listed=True)
        return row if row.trigger else None
    mark = _shared_end(head, between)
    between = between.removesuffix(mark)
    call_close = _shared_start(tail, between)
    row = replace(row, open=head.removesuffix(mark), separator=between.removeprefix(call_close))
    mark, has_id, before_name = mark.partition("{id}")
    row = replace(row, mark=mark, before_name=has_id + before_name, close=tail.removeprefix(call_close))
    if isinstance(tags := row.arguments, Tags):
        closer = tags.close.rstrip()
        if not call_close.startswith(closer) or not call_close.removeprefix(closer).strip():
            return None
        rest = call_close.removeprefix(closer).lstrip()
        call_close, row = rest, replace(row, arguments=replace(tags, close=call_close.removesuffix(rest)))
    row = replace(row, call_close=call_close)
    unmarked = not row.trigger and row.after_name is not None
    stray_id = "{id}" in row.open + row.separator + row.call_close + row.close
    return None if unmarked or stray_id or (has_id and row.after_name is None) else row


def _json_shape(text: str) -> tuple[CallFormat, str] | None:
    """The format of a call's body if its arguments are JSON, and that body."""
    for brace in re.finditer(r"\{", text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
        except (ValueError, RecursionError):
            continue
        body = text[brace.start() : end]
        if value == ARGUMENTS and (start := text.find(NAME, 0, brace.start())) != -1:
            after_name = text[start + len(NAME) : brace.start()].replace(NAME, "{name}")
            return CallFormat("probed", after_name=after_name), text[start:end]
        if value == {NAME: ARGUMENTS}:
            return CallFormat("probed", name_key=""), body
        name_key, arguments_key = _key_of(value, NAME), _key_of(value, ARGUMENTS)
        if name_key and arguments_key:
            return CallFormat("probed", name_key=name_key, arguments_key=arguments_key), body
    return None


def _key_of(call: dict[str, Any], wanted: object) -> str:
    return next((key for key, value in call.items() if value == wanted), "")


def _tag_shape(text: str) -> tuple[CallFormat, str] | None:
    """The same if each argument stands in tags. The body ends with the last value."""
    words = [word for pair in ARGUMENTS.items() for word in pair]
    # Atomic groups, or a template that repeats these words would make the search backtrack for minutes.
    pattern = NAME + "".join(f"(?>(.*?){word})" for word in words)
    if not (found := re.search(pattern, text, re.DOTALL)):
        return None
    after_name, middle, between, second_middle = found.groups()
    opening = _shared_end(after_name, between).lstrip()
    tags = Tags(opening, middle, between.removesuffix(opening))
    # Mere punctuation is a notation with quoting rules, which raw text would break.
    if (
        middle != second_middle
        or not middle
        or not all(re.search(r"\w", tag) for tag in (opening, tags.close))
    ):
        return None
    after_name = after_name.removesuffix(opening).replace(NAME, "{name}")
    return CallFormat("probed", after_name=after_name, arguments=tags), found[0]
