"""Reasoning budgets and lazy grammars in the engine, on a tiny model that is steered through a text."""

import json

import pytest

from backends.llama.costs import StepCosts
from backends.llama.sampling.sampler import Sampler
from backends.protocol import worker_pb2 as pb
from tests.backends.prompt.support import Reply, chat, collect, tool
from tests.support.dialects import COLOUR
from tests.support.direct import Pending

TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
THINKS, OPENS = TURNS + "{# <think> #}", TURNS + "<think>"
HARMONY = TURNS + "{# <|channel|> <|message|> #}"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
PAINT = tool("paint", COLOUR)


@pytest.fixture
def steered(load, monkeypatch):
    """The model writes, a byte at a time, what `script` has for the last of its keys in the reply so far."""
    monkeypatch.setattr(StepCosts, "seconds", lambda _, tokens, depth: 1.0)
    sample = Sampler.sample

    def ask(template, script, job, **settings):
        model = load(jinja=template, context_size=1024, **settings)
        vocabulary = model.backend._preprocessor._vocabulary
        by_piece = {vocabulary.piece(token): token for token in range(vocabulary.size)}

        def steer(sampler, logits, history, grammar):
            said = b"".join(map(vocabulary.piece, history[sampler._prompt_tokens :]))
            key = max(
                (key for key in script if key.encode() in said),
                key=lambda key: said.rfind(key.encode()) + len(key) if key else 0,
            )
            done = len(said.rpartition(key.encode())[2]) if key else len(said)
            wanted = script[key].encode()[done : done + 1]
            logits = logits.copy()
            logits[by_piece[wanted] if wanted else vocabulary.roles["eos"]] += 1000
            return sample(sampler, logits, history, grammar)

        monkeypatch.setattr(Sampler, "sample", steer)
        job.sampling.temperature, job.sampling.max_tokens = 0, job.sampling.max_tokens or 150
        pending = Pending(pb.Request(generate=job))
        model.backend.submit(pending.call)
        return pending.result()

    return ask


def replies(result, count=1):
    return [collect(delta for delta in result.deltas if delta.choice == index) for index in range(count)]


@pytest.mark.parametrize("jump_forward", [True, False])
@pytest.mark.parametrize(("template", "opening"), [(THINKS, "<think>"), (OPENS, "")])
def test_a_spent_budget_closes_the_thought_after_a_whole_character(steered, template, opening, jump_forward):
    job = chat(reasoning_budget=22)
    job.n = 2
    script = {"": opening + "ab" * 10 + "🦙" * 20, "</think>": "Yes."}
    result = steered(template, script, job, jump_forward=jump_forward)
    assert replies(result, 2) == [Reply("Yes.", "ab" * 10 + "🦙")] * 2
    assert result.finished.accepted_draft_tokens


def test_a_budget_that_is_not_spent_changes_nothing(steered):
    result = steered(OPENS, {"": "Hm.</think>Yes."}, chat(reasoning_budget=5))
    assert (replies(result), result.finished.forced_tokens) == ([Reply("Yes.", "Hm.")], 0)


def test_a_budget_of_zero_allows_no_thought(steered):
    assert replies(steered(OPENS, {"": "Yes."}, chat(reasoning_budget=0))) == [Reply("Yes.")]
    # The template is not known to think, so only the engine can close this thought.
    script = {"": "<think>abc", "</think>": "Yes."}
    assert replies(steered(TURNS, script, chat(reasoning_budget=0))) == [Reply("Yes.")]


def test_the_grammar_goes_on_after_the_budget_and_each_token_has_its_log_probability(steered):
    job = chat(reasoning_budget=3, schema={"const": [1]})
    job.top_logprobs = 0
    result = steered(OPENS, {"": "a" * 50, "</think>": "[1]"}, job)
    assert replies(result) == [Reply("[1]", "aaa")]
    assert len(result.logprobs) == result.finished.completion_tokens


def test_harmony_cannot_think_again_once_the_budget_is_spent(steered):
    script = {"": ANALYSIS + "a" * 50, "<|start|>assistant": ANALYSIS + "b" * 50, FINAL: "Yes."}
    job = chat(reasoning_budget=3, sampling=pb.Sampling(max_tokens=250))
    assert replies(steered(HARMONY, script, job)) == [Reply("Yes.", "aaa")]


def test_under_auto_text_is_free_and_a_call_keeps_to_its_schema(steered):
    text = "ab" * 20 + ' {"name": "other"}'
    result = steered(TURNS, {"": text}, chat(tools=[PAINT]))
    assert (replies(result), result.finished.forced_tokens) == ([Reply(text)], 0)
    assert result.finished.accepted_draft_tokens
    odd = tool("odd", {"properties": {"a": {"$ref": "#/nowhere"}}})
    job = chat(tools=[PAINT, odd])
    job.n = 2
    script = {"": '{"name": "paint", "arguments": {"shade', '"colour": "': 'green"}}', '"}': "}"}
    for reply in replies(steered(TURNS, script, job), 2):
        [(name, arguments)] = reply.calls
        assert (name, reply.finish) == ("paint", "tool_calls"), reply
        assert arguments in ({"colour": "red"}, {"colour": "blue"})


@pytest.mark.parametrize(
    ("written", "ignored"),
    [
        ('{"name": "paint", "arguments": {"colour": "red"}}', []),
        ('{"arguments": {"colour": "green"}, "name": "paint"}', ["tools[name=paint].parameters"]),
        ('<think><tool_call>{"name": "paint", "arguments": {}}', ["tools[name=paint].parameters"]),
    ],
)
def test_a_call_that_escapes_the_lazy_grammar_is_reported(steered, written, ignored):
    result = steered(THINKS, {"": written}, chat(tools=[PAINT], parallel_tool_calls=False))
    assert [name for name, _ in replies(result)[0].calls] == ["paint"]
    assert list(result.finished.ignored) == ignored


def test_a_spent_budget_closes_a_thought_whose_markers_were_probed(steered):
    thought = "{% if m.reasoning_content %}<plan>{{ m.reasoning_content }}</plan>{% endif %}"
    template = TURNS.replace("{{ m.content }}", thought + "{{ m.content }}")
    result = steered(template, {"": "<plan>" + "a" * 50, "</plan>": "Yes."}, chat(reasoning_budget=3))
    assert replies(result) == [Reply("Yes.", "aaa")]


def test_a_forced_call_that_is_cut_ends_in_length(steered):
    job = chat(tools=[PAINT], tool_choice=pb.TOOL_CHOICE_REQUIRED, parallel_tool_calls=False)
    whole = steered(TURNS, {"": ""}, job)
    job.sampling.max_tokens = whole.finished.completion_tokens - 3
    [reply] = replies(steered(TURNS, {"": ""}, job))
    assert reply.finish == "length"
    assert json.dumps(replies(whole)[0].calls[0][1]).startswith(reply.calls[0][1])
