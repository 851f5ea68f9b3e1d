"""Any order of roles fits any real template, and a chat that grows keeps its prompt."""

import random
import re
from functools import cache

import pytest

from backends.errors import WorkerError
from backends.prompt.escape import restore
from backends.prompt.planner import Planner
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
    "orphan orphan developer orphan user",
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
        orders = [" ".join(rng.choices(WORDS.split(), k=rng.randint(1, 8))) for _ in range(20)]
        for words in (*ORDERS, *orders):
            # The templates for tool use need tools.
            tools = TOOLS if "tool_use" in name or rng.random() < 0.5 else []
            if problem := loss(name, words, tools):
                failures.setdefault(name, []).append((words, bool(tools), problem))
    assert len(chat_templates()) > 70
    assert failures == {}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("user user", "[INST]T0.\n\nT1.[/INST]"),
        ("user system assistant user", "[INST]T0.\n\nT1.[/INST]T2.[INST]T3.[/INST]"),
        ("user assistant system user", "[INST]T0.[/INST]T1.[INST]T2.\n\nT3.[/INST]"),
        ("assistant user", "[INST][/INST]T0.[INST]T1.[/INST]"),
        ("system user assistant user", "[INST]T1.[/INST]T2.[INST]T0.\n\nT3.[/INST]"),
    ],
)
def test_a_strict_template_gets_alternating_roles(words, expected):
    assert prompt(NEMO, messages(words)) == expected


def test_a_strict_template_keeps_the_system_prompt_and_the_text_beside_a_call():
    text = prompt(NEMO, messages("system user text+call result"), tools=TOOLS)
    assert '[INST]T0.\n\nT1.[/INST]T2.[TOOL_CALLS][{"name": "look", ' in text
    assert "[/TOOL_RESULTS]Understood.[INST]T3.[/INST]" in prompt(NEMO, messages("user call result user"))


def test_an_order_that_the_template_takes_is_left_alone():
    words = "assistant system system user user assistant assistant system user"
    turns = [f"<|im_start|>{role}\nT{index}.<|im_end|>\n" for index, role in enumerate(words.split())]
    text = prompt("Qwen-Qwen2.5-7B-Instruct", messages(words))
    assert text.endswith("".join(turns) + "<|im_start|>assistant\n")


def test_calls_that_reuse_ids_keep_their_results():
    steps = [
        each
        for step in ("first", "second")
        for each in (
            message("assistant", calls=[("look", {})] * 2),
            *(message("tool", f"{step}-{n}", tool_call_id=f"call0000{n}") for n in range(2)),
        )
    ]
    for name in chat_templates():
        found = re.findall(r"(?:first|second)-\d", prompt(name, ["Look", *steps], tools=TOOLS))
        assert found == ["first-0", "first-1", "second-0", "second-1"], name


def test_results_follow_their_own_calls_where_a_turn_has_one_call():
    history = messages("user calls result result")
    text = prompt("openai-gpt-oss-120b", [*history[:2], history[3], history[2]], tools=TOOLS)
    assert re.findall(r"at-toolu_1_\d|T\d", text) == ["T0", "at-toolu_1_1", "T3", "at-toolu_1_0", "T2"]


@pytest.mark.parametrize(
    "name", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B", "openai-gpt-oss-120b", "google-gemma-4-31B-it", "GLM-4.7-Flash"]
)
def test_an_agents_notes_do_not_end_its_tool_loop(name):
    history = messages("system user system call result reminder text+call result system", thoughts=True)
    text = prompt(name, history, tools=TOOLS, think=True)
    assert " ".join(re.findall(r"(?:T|Hm)\d", text)) == "T0 T1 T2 Hm3 T4 T5 Hm6 T6 T7 T8"


def first_rewritten_step(name, steps, thoughts):
    """The first chat that changes the prompt of the step before, up to the last text of that prompt."""
    words, earlier = "", ""
    for step in steps:
        words += f" {step}"
        text = prompt(name, messages(words, thoughts), tools=TOOLS, think=thoughts)
        if not text.startswith(earlier):
            return words
        earlier = text[: text.rindex(f"T{len(words.split()) - 1}.")]
    return None


OPENINGS = ["system user", "system user system", "developer developer user user", "user"]
NOTES = ["", "", "system", "reminder", "reminder system"]
LOOP = ["call result", "text+call result", "calls result result"]


@pytest.mark.parametrize(
    ("plain", "steps", "thoughts", "at_least"),
    [
        (["call result"] * 2, LOOP, True, 70),
        (
            ["call result", "assistant user"] * 2,
            [*LOOP, "assistant user", "assistant system user"],
            False,
            55,
        ),
    ],
    ids=["a tool loop", "several questions"],
)
def test_a_chat_that_grows_keeps_its_prompt_wherever_the_template_does(plain, steps, thoughts, at_least):
    names = [
        name for name in chat_templates() if not first_rewritten_step(name, ["system user", *plain], thoughts)
    ]
    failures = {}
    for name in names:
        rng = random.Random(name)
        for opening in OPENINGS:
            # Once an answer follows, Harmony's template drops the text beside a call as it does a thought.
            pool = [
                step
                for step in steps
                if thoughts or "text" not in step or "<|channel|>" not in llama_source.chat_template(name)
            ]
            later = [f"{step} {rng.choice(NOTES)}" for step in rng.choices(pool, k=4)]
            if words := first_rewritten_step(name, [opening, *later], thoughts):
                failures[name] = words
    assert len(names) >= at_least
    assert failures == {}
