"""What one request may cost before and between the engine's steps."""

import asyncio
import json
import threading

import psutil
import pytest

from backends.errors import WorkerError
from backends.llama.engine.model_runner import ModelRunner
from backends.llama.sampling import constraint, grammar_trial
from backends.prompt import budget
from backends.prompt.prompter import Prompter
from backends.protocol import worker_pb2 as pb
from backends.service import Service
from tests.backends.prompt.support import chat, message, tool
from tests.support.direct import Pending
from tests.support.server import wait_for

pytestmark = pytest.mark.slow

PLAIN = "{% for message in messages %}{{ message.content }}{% endfor %}"
ENDLESS = "{% for a in range(99999 if 'loop' in messages|tojson else 1) %}" * 2 + "Hi" + "{% endfor %}" * 2
# Under 100 KiB, but the compiler copies the long value for each pair of branches.
EXPLODING = {
    "type": "object",
    "allOf": [
        {"properties": {"long": {"const": "x" * 90_000}}},
        *({"anyOf": [{"required": [f"{group}{n}"]} for n in range(100)]} for group in "ab"),
    ],
}


def send(model, **job):
    pending = Pending(pb.Request(**job))
    model.backend.submit(pending.call)
    return pending


def refusal(pending):
    with pytest.raises(WorkerError) as caught:
        pending.result()
    assert caught.value.code == "invalid_request"
    return caught.value


def compilers():
    children = psutil.Process().children()
    return {
        child for child in children if child.status() != "zombie" and "grammar_trial" in str(child.cmdline())
    }


@pytest.mark.parametrize(
    "job",
    [
        {"tokenize": {"text": " apple" * 1_000_000}},
        {"tokenize": {"chat": chat("</s>a" * 200_000).chat}},
        {"tokenize": {"chat": chat(*[message(role, "a") for role in ("user", "assistant")] * 4000).chat}},
        {"generate": chat(schema={"anyOf": [{"type": "null"}] * 10_000})},
        {"generate": chat(schema={"uniqueItems": True, "not": {"anyOf": [True] * 40_000}})},
    ],
    ids=["text", "guarded tokens", "messages", "schema", "schema's own check"],
)
def test_work_beyond_the_budget_is_refused(load, monkeypatch, job):
    model = load(jinja=PLAIN)
    monkeypatch.setattr(budget, "PREPARE_TIMEOUT_S", 0)
    assert "takes over" in refusal(send(model, **job)).cause


def test_a_cancel_ends_tokenizing_and_rendering(load, monkeypatch):
    model = load(jinja=ENDLESS)
    monkeypatch.setattr(budget, "PREPARE_TIMEOUT_S", 3600)
    monkeypatch.setattr(budget, "RENDER_TIMEOUT_S", 3600)
    long = [
        send(model, tokenize={"text": " apple" * 3_000_000}),
        send(model, tokenize={"chat": chat("loop").chat}),
    ]
    for pending in long:
        wait_for(lambda call=pending.call: call.beats > 2)
        pending.call.cancel()
    for pending in [send(model, tokenize={"text": "Hi"}) for _ in long]:
        assert pending.result().finished.tokens
    model.backend._preprocessor._counters.shutdown()
    assert not any(pending.call.ended for pending in long)


async def steps_between_counts(backend):
    service, steps = Service(""), set()
    service.backend, service._abilities = backend, []
    for _ in range(3):
        await service._run(backend, pb.Request(tokenize={"text": "Hi"}), lambda _: asyncio.sleep(0))
        steps.add((await service.GetStatus(pb.StatusRequest(), None)).steps)
    return steps


def test_token_counts_do_not_hide_a_hung_engine(load, monkeypatch):
    model, hung, release = load(), threading.Event(), threading.Event()
    wait_for(lambda: not model.backend.status().busy)
    assert len(asyncio.run(steps_between_counts(model.backend))) == 3
    execute = ModelRunner.execute
    monkeypatch.setattr(
        ModelRunner, "execute", lambda *step: (hung.set(), release.wait(60), execute(*step))[2]
    )
    chat_reply = model.start("Hi")
    assert hung.wait(60)
    chat_reply.call.cancel()
    assert len(asyncio.run(steps_between_counts(model.backend))) == 1
    release.set()


def test_token_counts_do_not_keep_a_chat_waiting(load, monkeypatch):
    model, release = load(), threading.Event()
    monkeypatch.setattr(Prompter, "tokenize", lambda *_: release.wait(60) and pb.Finished())
    counts = [send(model, tokenize={"text": "Hi"}) for _ in range(8)]
    assert model.ask("Hi").finished.completion_tokens
    assert not any(pending.call.ended for pending in counts)
    release.set()


@pytest.mark.parametrize(
    "job", [chat(gbnf='root ::= ("a"{1000}){1000}'), chat(schema=EXPLODING)], ids=["gbnf", "schema"]
)
def test_a_costly_grammar_is_refused_and_the_next_is_served(load, job):
    model = load(jinja=PLAIN)
    assert " more than " in refusal(send(model, generate=job)).cause
    assert model.ask("Hi", schema={"const": 7}).text == "7"


def test_a_grammar_that_names_a_token_gets_a_whole_trial():
    grammar = f"start: <[40000]> json\njson: %json {json.dumps(EXPLODING)}"
    with pytest.raises(grammar_trial.TooCostly):
        grammar_trial.GrammarTrials(50_000).run(grammar)


def test_a_compile_ends_at_its_time_limit_and_on_a_cancel(load, monkeypatch):
    monkeypatch.setattr(grammar_trial, "COMPILE_TIMEOUT_S", 0.05)
    model, before = load(jinja=PLAIN), compilers()
    assert "more than 0.05 s" in refusal(send(model, generate=chat(schema=EXPLODING))).cause
    (spare,) = wait_for(lambda: compilers() - before)
    spare.suspend()
    pending = send(model, generate=chat(schema={"const": 1}))
    wait_for(lambda: pending.call.beats > 50)
    pending.call.cancel()
    wait_for(lambda: not spare.is_running())


def test_a_costly_tool_is_left_loose_and_the_others_are_held(load):
    tools = [tool("costly", EXPLODING), tool("plain", {"type": "object"})]
    for each in tools:
        each.deferred = True
    job = chat(tools=tools, sampling={"max_tokens": 1})
    pending = send(load(jinja=PLAIN, context_size=2048), generate=job)
    wait_for(lambda: pending.call.ended)
    assert pending.call.take()[0].accepted.ignored == ["tools[name=costly].parameters"]


def test_a_grammar_that_holds_up_every_step_fails_its_own_request(load, monkeypatch):
    model = load()
    for name, value in {"BURST_S": 1e-9, "TOKEN_S": 0, "TOKEN_S_PER_ENTRY": 0}.items():
        monkeypatch.setattr(constraint, name, value)
    slow, other = model.start("Hi", schema={"type": "string", "minLength": 50}), model.start("Hi")
    assert "too long for each token" in refusal(slow).cause
    assert other.result().finished.completion_tokens


def test_sets_of_enums_are_served(load):
    names = {f"E{n}": {"enum": [f"{n}{letter}" for letter in "abcde"], "type": "string"} for n in range(8)}
    sets = {
        name: {"type": "array", "items": {"$ref": f"#/$defs/{name}"}, "uniqueItems": True} for name in names
    }
    schema = {"$defs": names, "type": "object", "properties": sets, "required": list(sets)}
    reply = json.loads(load().ask("Hi", schema=schema, max_tokens=400, temperature=1, seed=1).text)
    assert list(reply) == list(names)
    assert all(
        sorted(chosen) == sorted(set(chosen) & set(names[name]["enum"])) for name, chosen in reply.items()
    )
