"""A config's edits to replies. Each holds back only what it may yet change, so streams get them too."""

import re
from typing import Final, Protocol

from backends.protocol import worker_pb2 as pb

_HARMLESS: Final = re.compile(r"\\[^bBzZ]|\(\?[ims]+\)|\(\?P?<\w+>|\(\?:|[*+]\?|\[\^?[^\]]+\]")


class Edit(Protocol):
    def feed(self, text: str, final: bool) -> str:
        """Take more text and return what is settled. After `final`, nothing is held."""


class Cut:
    """Deletes every match of a pattern."""

    def __init__(self, pattern: str) -> None:
        from backends.prompt.reply import patterns

        self._timeout_s = patterns.TIMEOUT_S
        self._pattern = patterns.compile_go(pattern)
        # Never matches, so a partial match says that the pattern could still use more text.
        self._unfinished = patterns.compile_go(f"(?:{pattern})(?!)")
        # With only lazy repeats and no choices, a match cannot change when more text comes.
        self._first_match_stands = not re.search(r"[*+?{|$\\]", _HARMLESS.sub("", pattern))
        self._text = ""
        self._done = 0

    def feed(self, text: str, final: bool) -> str:
        self._text += text
        text, kept = self._text, []
        while self._done < len(text):
            match = self._pattern.search(text, self._done, timeout=self._timeout_s)
            open_from = len(text) if final else self._open_from()
            if (
                match is None
                or match.start() > open_from
                or not (final or self._stands(match.span(), open_from))
            ):
                end = min(open_from, match.start()) if match else open_from
                kept.append(text[self._done : end])
                self._done = end
                break
            kept.append(
                text[self._done : match.start()] + ("" if match[0] else text[match.end() : match.end() + 1])
            )
            self._done = max(match.end(), match.start() + 1)
        return "".join(kept)

    def _open_from(self) -> int:
        partial = self._unfinished.search(self._text, self._done, partial=True, timeout=self._timeout_s)
        return partial.start() if partial else len(self._text)

    def _stands(self, span: tuple[int, int], open_from: int) -> bool:
        return span[1] < len(self._text) and (span[0] < open_from or self._first_match_stands)


class Extract:
    """Keeps only the first match of each pattern, if any matches. It needs the whole reply."""

    def __init__(self, patterns: list[str]) -> None:
        self._patterns = patterns
        self._pieces: list[str] = []

    def feed(self, text: str, final: bool) -> str:
        self._pieces.append(text)
        if not final:
            return ""
        from backends.prompt.reply.patterns import find_all

        whole = "".join(self._pieces)
        return (
            "".join(match[0] for pattern in self._patterns for match in find_all(pattern, whole)[:1]) or whole
        )


class Trim:
    """Drops a prefix or a suffix, and then the whitespace at both ends."""

    def __init__(self, prefix: str = "", suffix: str = "") -> None:
        self._prefix = prefix
        self._suffix = suffix
        self._held = ""
        self._started = False

    def feed(self, text: str, final: bool) -> str:
        text = self._held + text
        if self._prefix:
            if not final and len(text) < len(self._prefix) and self._prefix.startswith(text):
                self._held = text
                return ""
            text, self._prefix = text.removeprefix(self._prefix), ""
        if final:
            settled = text.removesuffix(self._suffix).rstrip()
        else:
            sizes = range(len(self._suffix), -1, -1)
            overlap = next(size for size in sizes if text.endswith(self._suffix[:size]))
            settled = text[: len(text) - overlap].rstrip()
        self._held = text[len(settled) :]
        if not self._started:
            settled = settled.lstrip()
            self._started = bool(settled)
        return settled


class Prefix:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def feed(self, text: str, final: bool) -> str:
        if text:
            text, self._prefix = self._prefix + text, ""
        return text


EDIT_KEYS: Final = ("cutstrings", "extract_regex", "trimspace", "trimsuffix", "reply_prefix")


def edits_for(spec: pb.PromptSpec, stream: bool) -> list[Edit]:
    return [
        *(Cut(pattern) for pattern in spec.cutstrings if pattern),
        *([Extract(list(spec.extract_regex))] if spec.extract_regex and not stream else []),
        *(Trim(prefix=prefix) for prefix in spec.trimspace),
        *(Trim(suffix=suffix) for suffix in spec.trimsuffix),
        *([Prefix(spec.reply_prefix)] if spec.reply_prefix else []),
    ]
