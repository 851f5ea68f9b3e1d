"""Calls under `tool_choice: auto`: held once they open, found when out of place, and never whole when cut."""

import json

import pytest

from backends.prompt import TextReader
from backends.prompt.reply.scanner import is_whole_json
from tests.backends.prompt.support import Reply, chat, read, read_pieces, spec, tool, vocabulary
from tests.backends.prompt.test_families import (
    CALLS,
    FAMILIES,
    NAMES,
    TOOLS,
    as_the_template_writes,
    stage_of,
)
from tests.backends.prompt.walks import Stage, grammars_of

pytestmark = pytest.mark.download

QWEN, XML = "Qwen-Qwen3-0.6B", "Qwen3.5-4B"
EACH_FAMILY = pytest.mark.parametrize(("name", "start", "end", "parallel"), FAMILIES, ids=NAMES)
PARIS = [("get_weather", {"city": "Paris", "days": 3})]
JSON_CALL = '{"name": "get_weather", "arguments": {"city": "Paris", "days": 3}}'
TAGGED = f"<tool_call>\n{JSON_CALL}\n</tool_call>"
FUNCTION = (
    "<function=get_weather>\n<parameter=city>\nParis\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>"
)
XML_CALL = f"<tool_call>\n{FUNCTION}\n</tool_call>"


@EACH_FAMILY
def test_a_call_cut_anywhere_ends_in_length_and_its_arguments_stay_open(name, start, end, parallel):
    written = as_the_template_writes(name, start, end, CALLS[:1]).encode()
    for is_parallel in (True, False):
        prompt = stage_of(name).prepare(chat(tools=TOOLS, think=False, parallel_tool_calls=is_parallel))
        for cut in range(len(written)):
            reply = read_pieces(prompt.reader(), [written[:cut]], cut_short=True)
            if reply.finish != "length":
                assert (is_parallel, reply) == (False, Reply(calls=CALLS[:1], finish="tool_calls"))
            elif reply.calls and is_whole_json(reply.calls[0][1]):
                assert json.loads(reply.calls[0][1]) == CALLS[0][1]


@pytest.mark.parametrize(("name", "written"), [(QWEN, TAGGED), (XML, XML_CALL)])
def test_a_reply_that_stops_by_itself_inside_a_call_ends_in_length(name, written):
    assert read(spec(name), chat(tools=TOOLS, think=False), written.partition("ris")[0]).finish == "length"


@pytest.mark.parametrize(
    ("before", "finish"),
    [("<parameter=city", "length"), ("=days", "length"), (">\n3", "length"), ("</function", "tool_calls")],
)
def test_a_reply_that_stops_between_tags_is_whole_only_if_no_argument_is_begun_or_due(before, finish):
    assert read(spec(XML), chat(tools=TOOLS, think=False), XML_CALL.partition(before)[0]).finish == finish


@EACH_FAMILY
def test_an_open_call_is_held_to_a_known_tool_and_its_schema(name, start, end, parallel):
    stage, job = stage_of(name), chat(tools=TOOLS, think=False)

    def refused(*calls):
        return stage.first_refused(job, as_the_template_writes(name, start, end, calls))

    if name == "unsloth-Apriel-1.5":
        # Its template quotes the arguments, and the grammar wants them as an object.
        assert refused(*PARIS).startswith('"{')
        return
    # Seed's template prints a list as Python does, and the grammar wants JSON.
    calls = PARIS if "Seed" in name else CALLS if parallel else CALLS[:1]
    assert refused(*calls) is None
    assert refused(("get_weather", {"days": 3, "unit": "c", "city": "Paris"})) is None
    assert refused(("get_weather", {"city": "Paris", "days": 30})).startswith("0")
    assert refused(("get_weather", {"city": "Paris", "days": 3, "unit": "k"})).startswith("k")
    assert refused(("get_weather", {"city": "Paris"}))
    if parallel:
        assert refused(CALLS[1], ("get_weather", {"city": "Paris"}))
    # Bare JSON that names no tool is an answer like any other.
    assert (refused(("get_news", {})) or "news").startswith("news")
    assert bool(refused(("get_news", {}))) == (start != '{"name"')


@pytest.mark.parametrize(
    ("vocabulary_name", "name", "written"), [("qwen2", QWEN, TAGGED), ("qwen35", XML, XML_CALL)]
)
def test_a_real_vocabulary_keeps_its_own_tokens_in_text_and_in_a_call(vocabulary_name, name, written):
    stage, job = Stage(name, vocabulary(vocabulary_name)), chat(tools=TOOLS, think=False)
    assert stage.first_refused(job, f"Use <tool_call> tags, or <function=x>.\n{written}\n{written}") is None
    assert "list" in stage.first_refused(job, written.replace("get_weather", "list"))


@pytest.mark.parametrize(
    "value",
    [
        {"type": "string", "pattern": "(a)\\1"},
        {"$ref": "https://example.com/value.json"},
        {"type": "integer", "minimum": 5, "maximum": 1},
        {"type": "array", "uniqueItems": True},
        {"type": "text"},
    ],
)
@pytest.mark.parametrize("schema", [None, {"type": "array"}])
def test_a_schema_that_no_grammar_holds_is_loosened_and_reported(value, schema):
    stage = stage_of(QWEN)
    odd = tool("odd", {"type": "object", "properties": {"a": value}, "required": ["a"]})
    prompt, grammars = stage.prepare(chat(tools=[*TOOLS, odd], schema=schema)), grammars_of(stage.vocabulary)
    if not grammars.compiles(prompt.grammar):
        prompt = prompt.loosen(grammars.compiles)
    assert grammars.compiles(prompt.grammar)
    assert prompt.ignored == ["tools[name=odd].parameters"]


@pytest.mark.parametrize("name", [XML, "GLM-4.6", "MiniMax-M2", "google-gemma-4-31B-it", QWEN])
def test_tools_with_a_response_format_keep_the_native_notation(name):
    _, start, end, _ = FAMILIES[NAMES.index(name)]
    stage, job = stage_of(name), chat(tools=TOOLS, think=False, schema={"type": "array"})
    written = as_the_template_writes(name, start, end, CALLS[:1]).strip()
    assert stage.allows(job, written)
    assert stage.read(job, written).calls == CALLS[:1]
    assert stage.allows(job, "[1]")


@pytest.mark.parametrize(
    ("name", "written", "expected"),
    [
        (XML, f"Hm.\n{XML_CALL}", Reply("", "Hm.", PARIS, "tool_calls")),
        (XML, f"Hm.\n{XML_CALL}\n{XML_CALL}\n</think>\n", Reply("", "Hm.", PARIS * 2, "tool_calls")),
        (QWEN, f"<think>Hm.{TAGGED}", Reply("", "Hm.", PARIS, "tool_calls")),
        (XML, f"{XML_CALL} would do.", Reply("", f"{XML_CALL} would do.")),
        (XML, f"{XML_CALL}</think>{XML_CALL}", Reply("", XML_CALL, PARIS, "tool_calls")),
        (XML, "Use <tool_call> tags.</think>Yes.", Reply("Yes.", "Use <tool_call> tags.")),
        (XML, XML_CALL.replace("get_", "x"), Reply("", XML_CALL.replace("get_", "x"))),
        (XML, f"</think>On it.\n{FUNCTION}\n</tool_call>", Reply("On it.", "", PARIS, "tool_calls")),
        (XML, f"</think>{FUNCTION}\n{XML_CALL}", Reply("", "", PARIS * 2, "tool_calls")),
        (XML, "</think>Write <function=get_time> first.", Reply("Write <function=get_time> first.")),
        (XML, "</think><function=other>\n</function>", Reply("<function=other>\n</function>")),
        (QWEN, f"On it.\n{JSON_CALL}\n</tool_call>", Reply("On it.", "", PARIS, "tool_calls")),
        (QWEN, f"Write {JSON_CALL} there.", Reply(f"Write {JSON_CALL} there.")),
    ],
)
def test_a_call_out_of_place_counts_and_a_mention_does_not(name, written, expected):
    assert read(spec(name), chat(tools=TOOLS, think=True), written) == expected


def test_a_thought_that_is_cut_makes_no_call():
    reply = read(spec(XML), chat(tools=TOOLS, think=True), XML_CALL, cut_short=True)
    assert reply == Reply("", XML_CALL, finish="length")


def test_a_call_without_its_opening_tag_is_held_too():
    job = chat(tools=TOOLS, think=False)
    assert stage_of(XML).first_refused(job, FUNCTION) is None
    assert stage_of(XML).first_refused(job, FUNCTION.replace("3", "30")).startswith("0")


def test_a_backend_that_reads_only_text_reports_the_budget():
    assert TextReader(spec(QWEN), chat(reasoning_budget=5)).ignored == ["reasoning_budget"]
    assert TextReader(spec(QWEN), chat(reasoning_budget=-1)).ignored == []
