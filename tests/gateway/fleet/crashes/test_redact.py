import json

import pytest

from backends.protocol import worker_pb2 as pb
from gateway.fleet.crashes.redact import KEPT_BYTES, WITHHELD, RecentRequests, text_of, texts_of, withhold

TEXT = 'My "account" number is 4417 1234 5678\npin: 90210\n明日の会議は中止になりました'


def chat(text):
    request = pb.Request(id="request-number-one")
    request.generate.chat.messages.add(role="assistant").parts.add(text=text)
    return request


@pytest.mark.parametrize(
    "line",
    [
        f"prompt={TEXT!r}",
        json.dumps({"text": TEXT}),
        f"got {TEXT[:26]}...",
        "pin: 90210",
        "入力 会議は中止になり",
    ],
)
def test_a_line_that_repeats_a_request_is_withheld(line):
    assert withhold(f"before\n{line}\nafter", [text_of(chat(TEXT))]) == f"before\n{WITHHELD}\nafter"


@pytest.mark.parametrize("text", [TEXT, "error", "Is it out of memory?", ""])
def test_other_lines_stay(text):
    log = "CUDA error: out of memory\n\nassistant request-number-one"
    assert withhold(log, [text_of(chat(text))]) == log


def test_few_texts_are_kept():
    recent = RecentRequests()
    for letter in "abc":
        recent.add(chat(letter * (KEPT_BYTES // 2 - 100)))
    assert [text[0] for text in texts_of(recent)] == ["b", "c"]
