"""The first two prompts are those that Ollama 0.24 renders for the same templates and chats."""

import json

from backends.prompt import render_text
from backends.prompt.chat.renderer import Templates
from backends.prompt.formats import HERMES
from backends.prompt.function_keys import read_function_keys
from tests.backends.prompt.support import chat, message, spec, tool
from tests.support.ollama_store import CHATML

TOOLS = """{{- if .Tools }}Tools:{{ range .Tools }} {{ .Function.Name }} ({{ .Function.Description }})
{{- range $name, $p := .Function.Parameters.Properties }} {{ $name }}: {{ toTypeScriptType $p }}{{ end }}
{{- end }}
{{ end }}
{{- range $i, $m := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 }}
{{- if eq .Role "user" }}<|im_start|>user
{{ .Content }}<|im_end|>
{{ else if eq .Role "assistant" }}<|im_start|>assistant
{{ .Content }}
{{- range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
</tool_call>{{ end }}{{ if not $last }}<|im_end|>
{{ end }}
{{- else if eq .Role "tool" }}<|im_start|>user
<tool_response>{{ .Content }}</tool_response><|im_end|>
{{ end }}
{{- if and $last (ne .Role "assistant") }}<|im_start|>assistant
{{ end }}
{{- end }}"""
SCHEMA = {"type": "object", "properties": {"days": {"type": "integer"}, "city": {"type": ["string", "null"]}}}
WEATHER = tool("weather", SCHEMA)


def ollama(source):
    model = spec(source)
    model.prompt.jinja.is_ollama = True
    return model


def test_template_of_one_exchange_runs_for_each_and_the_last_ends_at_the_response():
    talk = chat(message("system", "Be Mario"), "Hi", message("assistant", "Hello"), "Who?")
    assert render_text(ollama(CHATML), talk) == (
        "<|im_start|>system\nBe Mario<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
        "<|im_start|>assistant\nHello<|im_end|>\n<|im_start|>user\nWho?<|im_end|>\n<|im_start|>assistant\n"
    )


def test_tools_are_written_and_read_in_the_templates_format():
    calling = message("assistant", calls=[("weather", {"days": 2, "city": "Oslo"})])
    assert render_text(ollama(TOOLS), chat("Rain?", calling, message("tool", "Yes"), tools=[WEATHER])) == (
        "Tools: weather (Does weather) city: string | null days: number\n"
        "<|im_start|>user\nRain?<|im_end|>\n<|im_start|>assistant\n"
        '<tool_call>\n{"name": "weather", "arguments": {"city":"Oslo","days":2}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>Yes</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    renderer = Templates(ollama(TOOLS), None, read_function_keys("")).renderer(has_tools=True)
    assert renderer.has_native_calls and renderer.call_format == HERMES


def test_a_printed_tool_is_its_whole_json():
    prompt = render_text(ollama("{{ .Tools }}\n" + TOOLS), chat(tools=[WEATHER]))
    function = {"name": "weather", "description": "Does weather", "parameters": SCHEMA}
    assert json.loads(prompt.partition("Tools:")[0]) == [{"type": "function", "function": function}]


def test_response_is_added_if_absent_and_cut_inside_a_condition():
    talk = chat("a", "b", message("assistant", "c"), "d")
    assert render_text(ollama("[{{ .Prompt }}]"), talk) == "[a\n\nb]c[d]"
    assert (
        render_text(ollama("[{{ .Prompt }}]{{ if .Response }}={{ .Response }}{{ end }};"), talk)
        == "[a\n\nb]=c;[d]"
    )


def test_thinking_is_on_unless_it_is_switched_off():
    model = ollama("{{ range .Messages }}{{ .Content }}{{ end }}:{{ if not .Think }}<think></think>{{ end }}")
    assert (render_text(model, chat()), render_text(model, chat(think=False))) == (
        "Hi:",
        "Hi:<think></think>",
    )
