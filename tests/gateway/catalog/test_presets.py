"""Aliases and presets, and the defaults that they give to a request."""

import asyncio

import pytest

from backends.prompt import render_text
from backends.protocol import worker_pb2 as pb
from gateway.api.common.defaults import apply_defaults
from gateway.catalog.check import check_paths
from gateway.errors import YardError
from gateway.gallery.install.removal import delete
from tests.backends.prompt.support import chat, message


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        ("claude-opus", "m"),
        ("claude-haiku-4", "small"),
        ("claude-haiku-3", "m"),
        ("claude-haiku-3:latest", "m"),
        ("claude-own", "claude-own"),
        ("sonnet[1m]", "m"),
        ("sonnet1", "small"),
        ("tie-1", "m"),
    ],
)
def test_the_most_exact_name_wins(folder, asked, found):
    folder.model("aliases: [claude-*, claude-haiku-3, 'sonnet[1m]', tie-?]")
    folder.write("small.yaml", "{aliases: [claude-haiku-*, '*', tie-?], parameters.model: w.gguf}")
    folder.write("claude-own.yaml", "parameters.model: w.gguf")
    folder.write("off.yaml", "{aliases: claude-opus, disabled: true, parameters.model: w.gguf}")
    assert folder.catalog.find(asked).name == found
    assert folder.catalog.find(None).name == "claude-own"
    assert folder.names() == ["claude-haiku-3", "claude-own", "m", "small", "sonnet[1m]"]


@pytest.mark.parametrize(
    ("keys", "fault"),
    [
        ("base: m\ncontext_size: 512", "line 2: context_size: it would need another worker"),
        ("base: m\noptions: [n_ubatch:8]", "options.n_ubatch: it would need another worker"),
        ("base: gone", "base: There is no model named 'gone'"),
        ("base: p", "p -> p is a cycle"),
        ("base: loop", "p -> loop -> p is a cycle"),
        ("base: ranks\nsystem_prompt: Hi", "'ranks' writes no text"),
    ],
)
def test_a_wrong_preset_is_refused_and_check_says_why(folder, keys, fault):
    folder.model("aliases: '*'")
    folder.write("loop.yaml", "base: p")
    folder.write("ranks.yaml", "{reranking: true, parameters.model: w.gguf}")
    path = folder.write("p.yaml", keys)
    with pytest.raises(YardError, match=fault):
        folder.catalog.find("p")
    assert "p" in [broken.name for broken in folder.catalog.broken()]
    (report,) = check_paths([path], folder.settings)
    assert fault in report.errors[0]


def filled(folder, base, preset, job):
    folder.model(base)
    folder.write("p.yaml", f"base: m\n{preset}")
    model, request = folder.catalog.find("p"), pb.Request(generate=job)
    apply_defaults(request, model.defaults)
    return model, request.generate


OFF, ON = {"think": False}, {"think": True}


@pytest.mark.parametrize(
    ("base", "preset", "asked", "sent"),
    [
        ("reasoning: {disable: true}", "", {}, OFF),
        ("reasoning: {disable_reasoning: true}", "", ON, ON),
        ("reasoning: {disable: true}", "reasoning: {disable: false}", {}, ON),
        ("reasoning: {disable: true}", "reasoning_effort: low", {}, {"reasoning_effort": "low"}),
        ("reasoning_effort: none", "", {"reasoning_effort": "high"}, {"reasoning_effort": "high"}),
        ("reasoning_effort: high", "options: [reasoning_budget:0]", {}, OFF),
        ("reasoning_effort: high\nreasoning_budget: 9", "", OFF, OFF),
        ("reasoning_budget: 0", "", ON, ON),
        ("options: [reasoning_budget:9]", "", {}, {"reasoning_budget": 9}),
        ("reasoning_budget: 9", "reasoning_budget: -1", {}, {"reasoning_budget": -1}),
        ("", "reasoning_budget: 9", {"reasoning_budget": 5}, {"reasoning_budget": 5}),
        ("reasoning_effort: none", "", *[{"template_kwargs_json": '{"enable_thinking": true}'}] * 2),
    ],
)
def test_thinking_comes_from_the_request_then_the_preset_then_the_base(folder, base, preset, asked, sent):
    messages = [message("user", "Hi")]
    _, job = filled(folder, base, preset, pb.Generate(chat=pb.Chat(messages=messages, **asked)))
    assert job.chat == pb.Chat(messages=messages, **sent)


JINJA = "template.jinja: '{% for m in messages %}{{ m.content }}|{% endfor %}'"
GO = "template.chat: '{{if not .SuppressSystemPrompt}}{{.SystemPrompt}}|{{end}}{{.Input}}|'"


@pytest.mark.parametrize("template", [JINJA, GO])
@pytest.mark.parametrize(
    ("preset", "messages", "first"),
    [("", [], "Base"), ("system_prompt: Preset", [], "Preset"), ("system_prompt: Preset", ["Own"], "Own")],
)
def test_a_chat_gets_one_system_prompt(folder, template, preset, messages, first):
    asked = chat(*(message("system", text) for text in messages), "Hi")
    model, job = filled(folder, f"system_prompt: Base\n{template}", preset, asked)
    assert render_text(model.spec, job).replace("\n", "|") == f"{first}|Hi|"
    assert not model.warnings


def test_rm_keeps_what_a_preset_or_an_alias_needs(folder):
    folder.model("aliases: [other, 'x-*']")
    folder.write("p.yaml", "base: m")
    for name, refusal in (("m", "base of 'p'"), ("other", "one of the `aliases`"), ("x-1", "no model named")):
        with pytest.raises(YardError, match=refusal):
            asyncio.run(delete(name, folder.settings))
    assert asyncio.run(delete("p", folder.settings)) == ["p.yaml"]
    assert asyncio.run(delete("m", folder.settings)) == ["m.yaml", "w.gguf"]
