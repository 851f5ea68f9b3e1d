import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.prompt import TextReader
from backends.protocol import worker_pb2 as pb
from tests.backends.prompt.support import Reply, chat, completion, read, spec, tool
from tests.backends.prompt.walks import Stage

QWEN = "Qwen-Qwen3-0.6B"
TOOLS = [tool("add", {"type": "object", "properties": {"a": {"type": "integer"}}})]
CALL = '{"name": "add", "arguments": {"a": 1}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
ADDED = [("add", {"a": 1})]
TEXTS = st.text("ab \né", max_size=14)


def stopping(*stops):
    return pb.Sampling(stop=stops)


@given(TEXTS, st.lists(st.text("ab é", min_size=1, max_size=4), min_size=1, max_size=3))
def test_text_ends_before_the_first_stop_string_to_be_completed(text, stops):
    ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert (
        read(spec(), completion(sampling=stopping(*stops)), text).text
        == text[: min(ends)[1] if ends else None]
    )


def test_text_is_held_back_only_while_it_may_be_a_stop_string():
    reader = TextReader(spec(), completion(sampling=stopping("wo three")))
    sent = ["".join(d.text for d in reader.feed_bytes(piece)) for piece in (b"one", b" two", b" thr", b"ee")]
    assert sent == ["one", " t", "", ""]
    last = reader.finish(cut_short=True)[-1]
    assert (last.finish_reason, last.stop_string) == ("stop", "wo three")


def test_half_a_character_at_the_limit_is_dropped():
    reader = TextReader(spec(), completion())
    deltas = [*reader.feed_bytes("a🦙".encode()[:3]), *reader.finish(cut_short=True)]
    assert [(delta.text, delta.finish_reason) for delta in deltas] == [("a", ""), ("", "length")]


@pytest.mark.download
def test_a_control_token_is_no_content_but_can_be_a_stop_string():
    stage = Stage(QWEN)
    assert stage.read(chat(), "a<|im_start|>b").text == "ab"
    assert stage.read(chat(sampling=stopping("<|im_start|>")), "a<|im_start|>b").text == "a"


@given(TEXTS, st.sampled_from(["a+", "ab|a", "a.*?b", r"\s+$", "^a", "(?s)é.*", "b*", r"\bab"]))
def test_edits_give_a_stream_what_they_give_a_whole_reply(text, pattern):
    model = spec(cutstrings=[pattern], trimspace=["ab"], trimsuffix=["ba"])
    cut = re.sub(pattern.replace("$", r"\Z"), "", text)
    expected = cut.removeprefix("ab").strip().removesuffix("ba").strip()
    assert read(model, completion(stream=True), text).text == expected


def test_extract_regex_needs_a_whole_reply_and_says_so():
    model = spec(extract_regex=[r"\d+"], reply_prefix="=")
    assert read(model, completion(), "a 12 b 3").text == "=12"
    assert TextReader(model, completion(stream=True)).ignored == ["extract_regex"]


@pytest.mark.download
def test_nothing_edits_a_reply_that_must_fit_a_schema():
    model, job = spec(QWEN, cutstrings=["1"]), chat(schema={}, sampling=stopping("2"), think=False)
    assert read(model, job, "[1, 2]").text == "[1, 2]"
    assert TextReader(model, job).ignored == ["stop", "cutstrings"]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (f"<think>a</think>Let me.\n{TAGGED}\n", Reply("Let me.", "a", ADDED, "tool_calls")),
        (f"<think>{TAGGED}</think>No.", Reply("No.", TAGGED)),
        (CALL, Reply(calls=ADDED, finish="tool_calls")),
        (f"```json\n[{CALL}, {CALL}]\n```", Reply(calls=ADDED * 2, finish="tool_calls")),
        ('<tool_call>{"arguments": {"a": 1}, "name": "add"}', Reply(calls=ADDED, finish="tool_calls")),
        ('<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}', Reply(calls=ADDED, finish="tool_calls")),
        ('<tool_call>{"name": "add"}</tool_call>', Reply(calls=[("add", {})], finish="tool_calls")),
        *(
            (text, Reply(text))
            for text in (
                '{"name": "Ada", "age": 3}',
                "Use <tool_call> tags.",
                "a <tool_ ",
                "[1]",
                "```py\n1```",
                "",
            )
        ),
    ],
)
@pytest.mark.download
def test_calls_are_told_from_text(written, expected):
    assert read(spec(QWEN), chat(tools=TOOLS), written) == expected


@pytest.mark.download
def test_tool_choice_none_reads_no_calls_and_one_call_may_be_the_limit():
    assert read(spec(QWEN), chat(tools=TOOLS, tool_choice=pb.TOOL_CHOICE_NONE), TAGGED) == Reply(TAGGED)
    assert read(spec(QWEN), chat(tools=TOOLS, parallel_tool_calls=False), TAGGED * 2).calls == ADDED


@pytest.mark.download
def test_arguments_are_sent_as_they_come():
    reader = TextReader(spec(QWEN), chat(tools=TOOLS))
    [delta] = reader.feed_bytes(TAGGED.partition("1")[0].encode())
    assert [(call.name, call.arguments) for call in delta.tool_calls] == [("add", '{"a": ')]


@pytest.mark.download
def test_a_stop_string_never_cuts_a_thought_or_a_call():
    job = chat(tools=TOOLS, sampling=stopping("a"))
    assert read(spec(QWEN), job, f"<think>a</think>{TAGGED}") == Reply("", "a", ADDED, "tool_calls")


FREE = {"grammar": {"disable": True}}


@pytest.mark.parametrize(
    ("keys", "written", "text"),
    [
        ({"response_regex": [r"call (?P<name>\w+) (?P<arguments>.*)"]}, 'call add {"a": 1}', ""),
        (
            {
                "response_regex": r"(?P<name>\w+)\((?P<arguments>.*)\)",
                "argument_regex": r"(?P<key>\w)=(?P<value>\d)",
            },
            "add(a=1)",
            "",
        ),
        (
            {"json_regex_match": ["(?s)<o>(.*?)</o>"], "capture_llm_results": ["<t>(.*?)</t>"]},
            f"<t>Hm</t><o>{CALL}</o>",
            "Hm",
        ),
        ({"replace_function_results": [{"key": r"'(\w+)'", "value": '"$1"'}]}, CALL.replace('"', "'"), ""),
        ({"function_name_key": "f", "function_arguments_key": "x"}, '{"f": "add", "x": {"a": 1}}', ""),
    ],
)
def test_the_function_keys_of_a_config_find_calls(keys, written, text):
    model = spec(go={"chat": "{{.Input}}"}, function=FREE | keys)
    assert read(model, chat(tools=TOOLS), written) == Reply(text, calls=ADDED, finish="tool_calls")
    assert read(model, chat(tools=TOOLS), "Hello") == Reply("Hello")


def test_the_no_action_tool_is_a_reply_in_words():
    stage = Stage(go={"chat": "{{.Input}}"}, function={"no_action_function_name": "say"})
    written = '{"name": "say", "arguments": {"message": "Hi \\"you\\"\\n🦙"}}'
    assert stage.allows(chat(tools=TOOLS), written)
    assert not stage.allows(chat(tools=TOOLS), "Hi")
    assert read(stage.spec, chat(tools=TOOLS), written) == Reply('Hi "you"\n🦙')


@pytest.mark.parametrize(
    ("grammar", "allowed", "refused"),
    [
        ({}, CALL, f"{CALL}\n{CALL}"),
        ({"parallel_calls": True}, f"{CALL}\n{CALL}", "Hi"),
        ({"mixed_mode": True}, "Hi", '{"name": "other"'),
        ({"prefix": "Call: "}, f"Call: {CALL}", CALL),
        ({"schema_type": "llama3.1"}, '<function=add>{"a": 1}</function>', CALL),
        ({"triggers": [{"word": "<tool_call>"}]}, f"Well. {TAGGED}", "Well. <tool_call>no"),
    ],
)
def test_the_grammar_keys_of_a_config_shape_calls(grammar, allowed, refused):
    stage, job = Stage(go={"chat": "{{.Input}}"}, function={"grammar": grammar}), chat(tools=TOOLS)
    assert stage.allows(job, allowed)
    assert not stage.allows(job, refused)
    assert stage.read(job, allowed).calls == ADDED * allowed.count("add")


@pytest.mark.download
def test_the_parsing_fallback_finds_calls_without_tools():
    assert read(spec(QWEN, function={"automatic_tool_parsing_fallback": True}), chat(), TAGGED).calls == ADDED
    assert read(spec(QWEN), chat(), TAGGED).calls == []
