import pytest

from backends.errors import WorkerError
from backends.prompt import budget, render_text
from backends.prompt.chat import jinja_chat
from backends.prompt.chat.probing import probe_calls
from tests.backends.prompt.support import chat, completion, prompter, spec, tool


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__[0] }}",
        "{{ messages.append(1) }}",
        "{% include 'other.jinja' %}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(60) }}",
        "{{ 'a' * 10 ** 12 }}",
        "{{ 9 ** 9999999999 }}",
        "{{ 'a'.ljust(10 ** 12) }}",
        "{{ '%99999999999d' % 1 }}",
        "{% set n = namespace(s='a') %}{% for i in range(64) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
    ],
)
def test_a_template_that_oversteps_fails_and_names_its_file(source, monkeypatch):
    monkeypatch.setattr(budget, "RENDER_TIMEOUT_S", 0.02)
    monkeypatch.setattr(budget, "MAX_RENDERED_CHARS", 100_000)
    with pytest.raises(WorkerError, match=r"model\.jinja failed"):
        render_text(spec(source), chat())


def test_a_message_is_never_template_source():
    assert render_text(spec("{{ messages[0].content }}"), chat("{{ 6 * 7 }}")) == "{{ 6 * 7 }}"


def test_a_templates_own_refusal_is_the_callers_error():
    with pytest.raises(WorkerError, match="refuses this chat: Ask politely") as refusal:
        render_text(spec("{{ raise_exception('Ask politely') }}"), chat("one", "two"))
    assert (refusal.value.code, refusal.value.param) == ("invalid_request", "messages")


def test_a_broken_template_names_its_line_and_spares_completions():
    model = prompter("gpt-2", "a\n{% if %}")
    assert len(model.prepare(completion("Hi"), 10).items) == 1
    with pytest.raises(WorkerError, match=r"model\.jinja failed: line 2"):
        model.prepare(chat(), 10)


@pytest.mark.parametrize("name", ["from_json", "fromjson"])
def test_a_template_can_parse_json(name):
    source = """{{ ('{"city": "Oslo"}' | FILTER).city }}: {{ messages[0].content }}"""
    assert render_text(spec(source.replace("FILTER", name)), chat("Hi")) == "Oslo: Hi"


def test_a_template_that_never_ends_on_calls_costs_its_trials_little(monkeypatch):
    monkeypatch.setattr(budget, "RENDER_TIMEOUT_S", 3600)
    monkeypatch.setattr(jinja_chat, "TRIAL_TIMEOUT_S", 0.02)
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    source = (
        "{% for m in messages %}{{ m.content }}{% if m.tool_calls %}" + endless + "{% endif %}{% endfor %}"
    )
    assert "You can call these tools" in render_text(spec(source), chat(tools=[tool("paint", {})]))


def test_a_template_that_repeats_the_words_of_the_probe_has_no_format():
    repeated = "probe_toolprobe_keyprobe-valueprobe_more" * 100
    assert probe_calls(repeated, repeated, "probe-answer") is None
