"""The requests and replies to replay, as text in the ChatML format."""

import re
from collections.abc import Iterator
from itertools import groupby
from pydoc_data.topics import topics
from typing import Final, NamedTuple

_SESSION: Final = re.compile(r"^# aider chat started at .*$", re.MULTILINE)
_QUOTATION: Final = re.compile(r"^<<<<<<< SEARCH$.*?^=======$", re.MULTILINE | re.DOTALL)
_REPLY_START: Final = "<|im_start|>assistant\n"


class Exchange(NamedTuple):
    prompt: str
    reply: str


def _turn(role: str, text: str) -> str:
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def _speaker(line: str) -> str:
    return {"####": "user", ">": "tool"}.get(line.partition(" ")[0], "assistant")


def aider_sessions(history: str) -> Iterator[Exchange]:
    """Every reply in an `.aider.chat.history.md`, each after its session's messages so far.

    The log leaves out the files that were sent. A reply's SEARCH blocks quote them, so those are put in its
    prompt. Otherwise earlier replies would get the credit for text that the real prompt held too.
    """
    for session in _SESSION.split(history):
        chat, is_asked = "", False
        for speaker, lines in groupby(session.splitlines(), _speaker):
            kept = (line if speaker == "assistant" else line.partition(" ")[2].rstrip() for line in lines)
            if not (text := "\n".join(kept).strip()):
                continue
            is_asked |= speaker == "user"
            if speaker == "assistant" and is_asked:
                files = _turn("system", "\n".join(_QUOTATION.findall(text)))
                yield Exchange(files + chat + _REPLY_START, text)
            chat += _turn(speaker, text)


def fresh_text() -> Iterator[Exchange]:
    """Each topic of Python's reference as the reply to a request for it, less paragraphs seen before."""
    seen: set[str] = set()
    for topic, page in sorted(topics.items()):
        paragraphs = [" ".join(paragraph.split()) for paragraph in page.split("\n\n")]
        if new := [paragraph for paragraph in paragraphs if paragraph not in seen]:
            yield Exchange(_turn("user", f"Explain {topic} in Python.") + _REPLY_START, "\n\n".join(new))
        seen.update(paragraphs)
