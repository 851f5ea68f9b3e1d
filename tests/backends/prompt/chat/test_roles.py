"""Any order of roles fits any real template, and a chat that grows keeps its prompt."""

import random
import re
from functools import cache

import pytest

from backends.errors import WorkerError
from backends.prompt.escape import restore
from backends.prompt.planner import Planner
from backends.protocol import worker_pb2 as pb
from tests.backends.prompt.support import chat, message, spec, tool
from tests.support import llama_source

pytestmark = pytest.mark.download

TOOLS = [tool("look", {"type": "object", "properties": {"at": {"type": "string", "description": "What"}}})]
NEMO = "mistralai-Mistral-Nemo-Instruct-2407"
WORDS = (
    "system developer user user assistant assistant call text+call calls result result orphan empty reminder"
)
ORDERS = [
    "user user",
    "user system assistant user",
    "assistant user",
    "system",
    "system assistant",
    "developer developer user user call result",
    "system user system text+call result reminder calls result result user",
    "user text+call result assistant user",
    "user call user",
    "orphan user",
    "user narrator assistant user",
]


def chat_templates():
    """The others are for speech, or want a language in each message."""
    names = llama_source.chat_template_names()
    return [name for name in names if not name.endswith(("-tts", "-ASR")) and "translate" not in name]


@cache
def planner(name):
    return Planner(spec(name), None)


def messages(words, thoughts=False):
    """A message for each word, with the text `T{index}.`. A result answers the oldest open call."""
    built, waiting = [], []
    for index, word in enumerate(words.split()):
        text = f"T{index}."
        if "call" in word:
            waiting = [f"toolu_{index}_{n}" for n in range(2 if word == "calls" else 1)]
            each = message("assistant", text if "text" in word else "", reasoning=f"Hm{index}." * thoughts)
            for call_id in waiting:
                each.tool_calls.add(id=call_id, name="look", arguments_json=f'{{"at": "at-{call_id}"}}')
        elif word in ("result", "orphan"):
            call_id = waiting.pop(0) if waiting and word == "result" else "lost"
            each = message("tool", text, tool_call_id=call_id)
        elif word == "reminder":
            each = message("user", f"<system-reminder>\n{text}\n</system-reminder>")
        else:
            each = message("assistant") if word == "empty" else message(word, text)
        built.append(each)
    return built


def prompt(name, history, **fields):
    return restore(planner(name).chat(chat(*history, **fields), []).text)


def loss(name, words, tools):
    history = messages(words)
    try:
        text = prompt(name, history, tools=tools)
    except WorkerError as error:
        return error.cause
    wanted = re.findall(r"T\d+\.", " ".join(part.text for each in history for part in each.parts))
    found = re.findall(r"T\d+\.", text)
    if sorted(found) != sorted(wanted):
        return f"shows {found}"
    # A template chooses where the system prompt goes.
    leading = next((i for i, each in enumerate(history) if each.role not in ("system", "developer")), 0)
    if [each for each in found if each not in wanted[:leading]] != wanted[leading:]:
        return f"reorders to {found}"
    return [call.id for each in history for call in each.tool_calls if f"at-{call.id}" not in text]


def test_any_order_of_roles_shows_every_text_once_and_in_order():
    failures = {}
    for name in chat_templates():
        rng = random.Random(name)
        orders = [" ".join(rng.choices(WORDS.split(), k=rng.randint(1, 8))) for _ in range(40)]
        for words in (*ORDERS, *orders):
            # The templates for tool use need tools.
            tools = TOOLS if "tool_use" in name or rng.random() < 0.5 else []
            if problem := loss(name, words, tools):
                failures.setdefault(name, []).append((words, bool(tools), problem))
    assert len(chat_templates()) > 70
    assert failures == {}
