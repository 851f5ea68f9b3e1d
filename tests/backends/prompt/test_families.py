"""Each family's calls and thoughts, against its real chat template."""

import functools
import itertools

import jsonschema
import pytest

from backends.errors import WorkerError
from backends.prompt import render_text
from backends.protocol import worker_pb2 as pb
from tests.backends.prompt.support import Reply, chat, message, read, read_pieces, spec, tool, vocabulary
from tests.backends.prompt.walks import Stage
from tests.support import llama_source

pytestmark = pytest.mark.download

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where"},
        "days": {"type": "integer", "description": "How long", "minimum": 1, "maximum": 9},
        "hot": {"type": "boolean", "description": "Whether"},
        "tags": {"type": "array", "description": "What", "items": {"type": "string"}, "maxItems": 2},
        "unit": {"type": "string", "description": "How", "enum": ["c", "f"]},
        "zip": {"type": "string", "description": "Digits"},
    },
    "required": ["city", "days"],
}
CLOCK = {"type": "object", "properties": {}}
TOOLS = [tool("get_weather", WEATHER), tool("get_time", CLOCK)]
STRICT_TOOLS = [tool("get_weather", WEATHER, strict=True), tool("get_time", CLOCK, strict=True)]
CALLS = [
    (
        "get_weather",
        {"city": 'Zürich "}" <b>\n🦙', "days": 3, "hot": True, "tags": ["a", "]"], "zip": "8001"},
    ),
    ("get_time", {}),
]

# A template, what a call starts with, what ends the turn, and whether a turn can have several calls.
FAMILIES = [
    ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "<tool_call>", "<|im_end|>", True),
    ("Qwen-Qwen2.5-7B-Instruct", "<tool_call>", "<|im_end|>", True),
    ("Qwen-Qwen3-0.6B", "<tool_call>", "<|im_end|>", True),
    ("Qwen3-Coder", "<tool_call>", "<|im_end|>", True),
    ("Qwen3.5-4B", "<tool_call>", "<|im_end|>", True),
    ("meta-llama-Llama-3.1-8B-Instruct", '{"name"', "<|eot_id|>", False),
    ("meta-llama-Llama-3.2-3B-Instruct", '{"name"', "<|eot_id|>", False),
    ("meetkai-functionary-medium-v3.1", "<function=", "<|eom_id|>", True),
    ("mistralai-Mistral-Nemo-Instruct-2407", "[TOOL_CALLS]", "[TOOL_RESULTS]", True),
    ("Mistral-Small-3.2-24B-Instruct-2506", "[TOOL_CALLS]", "[TOOL_RESULTS]", True),
    ("mistralai-Ministral-3-14B-Reasoning-2512", "[TOOL_CALLS]", "[TOOL_RESULTS]", True),
    ("google-gemma-4-31B-it", "<|tool_call>", "<|tool_response>", True),
    ("openai-gpt-oss-120b", " to=functions", "<|call|>", False),
    ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "<｜tool▁calls▁begin｜>", "<｜end▁of▁sentence｜>", True),
    ("deepseek-ai-DeepSeek-V3.1", "<｜tool▁calls▁begin｜>", "<｜end▁of▁sentence｜>", True),
    ("deepseek-ai-DeepSeek-V3.2", "<｜DSML｜function_calls>", "<｜end▁of▁sentence｜>", True),
    ("deepseek-ai-DeepSeek-V4", "<｜DSML｜tool_calls>", "<｜end▁of▁sentence｜>", True),
    ("GLM-4.6", "<tool_call>", "<|observation|>", True),
    ("GLM-4.7-Flash", "<tool_call>", "<|observation|>", True),
    ("Kimi-K2-Instruct", "<|tool_calls_section_begin|>", "<|im_end|>", True),
    ("MiniMax-M1", "<tool_calls>", "<end_of_sentence>", True),
    ("MiniMax-M2", "<minimax:tool_call>", "[e~[", True),
    ("ByteDance-Seed-OSS", "<seed:tool_call>", "<seed:eos>", True),
    ("CohereForAI-c4ai-command-r7b-12-2024-tool_use", "<|START_ACTION|>", "<|END_OF_TURN_TOKEN|>", True),
    ("NVIDIA-Nemotron-Nano-v2", "<TOOLCALL>", "\n<SPECIAL_12>", True),
    ("unsloth-Apriel-1.5", "<tool_calls>", "\n<|end|>", True),
    ("ibm-granite-granite-4.0", "<tool_call>", "<|end_of_text|>", True),
    # These know no tools.
    ("google-gemma-2-2b-it", '{"name"', "<end_of_turn>", True),
    ("microsoft-Phi-3.5-mini-instruct", '{"name"', "<|end|>", True),
]
NAMES = [family[0] for family in FAMILIES]
stage_of = functools.cache(Stage)


def context(calls):
    results = [message("tool", f"result-{i}", tool_call_id=f"call0000{i}") for i in range(len(calls))]
    return [message("system", "A rule"), "A question", message("assistant", calls=calls), *results]


def as_the_template_writes(name, start, end, calls):
    turn = render_text(spec(name), chat(*context(calls), tools=TOOLS)).partition("A question")[2]
    return turn[(at := turn.index(start)) : turn.index(end, at)]


@pytest.mark.parametrize(("name", "start", "end", "parallel"), FAMILIES, ids=NAMES)
def test_a_rendered_call_is_read_back_wherever_it_is_split(name, start, end, parallel):
    calls = CALLS if parallel else CALLS[:1]
    written, expected = (
        as_the_template_writes(name, start, end, calls),
        Reply(calls=calls, finish="tool_calls"),
    )
    model, job = spec(name), chat(tools=TOOLS, think=False)
    assert read(model, job, written) == expected
    stage = stage_of(name)
    assert stage.read(job, written) == expected
    prompt, data = stage.prepare(job), written.encode()
    for cut in range(len(data)):
        assert read_pieces(prompt.reader(), [data[:cut], data[cut:]]) == expected
    for cut in range(0, data.index(b"8001"), 3):
        assert read_pieces(prompt.reader(), [data[:cut]], cut_short=True).finish == "length"


@pytest.mark.parametrize("name", NAMES)
def test_whatever_the_grammar_of_a_forced_call_allows_is_read_as_valid_calls(name):
    stage = stage_of(name)
    for think, seed in itertools.product((False, True), range(2)):
        prompt = stage.prepare(chat(tools=TOOLS, tool_choice=pb.TOOL_CHOICE_REQUIRED, think=think))
        reply = stage.wander(prompt, seed)
        assert (reply.finish, reply.text) == ("tool_calls", "")
        for called, arguments in reply.calls:
            jsonschema.validate(arguments, {"get_weather": WEATHER, "get_time": CLOCK}[called])


@pytest.mark.parametrize("name", NAMES)
def test_strict_tools_allow_text_and_only_valid_calls(name):
    stage = stage_of(name)
    prompt = stage.prepare(chat(tools=STRICT_TOOLS, think=False))
    replies = [stage.wander(prompt, seed) for seed in range(6)]
    assert any(reply.text for reply in replies)
    for called, arguments in (call for reply in replies for call in reply.calls):
        jsonschema.validate(arguments, {"get_weather": WEATHER, "get_time": CLOCK}[called])


@pytest.mark.parametrize(
    ("vocabulary_name", "name"),
    [
        ("qwen2", "Qwen-Qwen2.5-7B-Instruct"),
        ("qwen35", "Qwen3.5-4B"),
        ("llama-bpe", "meta-llama-Llama-3.1-8B-Instruct"),
    ],
)
def test_the_grammar_allows_the_native_call_in_the_real_vocabulary(vocabulary_name, name):
    _, start, end, _ = FAMILIES[NAMES.index(name)]
    stage = Stage(name, vocabulary(vocabulary_name))
    job = chat(tools=TOOLS, tool_choice=pb.TOOL_CHOICE_REQUIRED, think=False)
    calls = [("get_weather", {"city": "Zürich", "days": 3, "tags": ["a"], "unit": "c"})]
    written = as_the_template_writes(name, start, end, calls)
    assert stage.allows(job, written)
    assert not stage.allows(job, written.replace("3", "30"))
    assert stage.read(job, written).calls == calls


def test_every_chat_template_shows_the_rule_the_tools_and_the_results():
    failures = {}
    # The others are for speech, or want a language in each message.
    for name in llama_source.chat_template_names():
        if not name.endswith("-tts") and "translate" not in name:
            try:
                text = render_text(
                    spec(name), chat(*context(CALLS), message("assistant", "Sunny"), "More", tools=TOOLS)
                )
                wanted = ("A rule", "A question", "Does get_weather", "8001", "result-0", "result-1", "Sunny")
                failures[name] = [part for part in wanted if part not in text]
            except WorkerError as error:
                failures[name] = error.cause
    assert len(failures) > 70
    assert {name: failure for name, failure in failures.items() if failure} == {}


THINKERS = [
    ("Qwen-Qwen3-0.6B", "<think>\nLet me see.\n</think>\n\n"),
    ("Qwen3.5-4B", "Let me see.\n</think>\n\n"),
    ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "Let me see.\n</think>\n\n"),
    ("deepseek-ai-DeepSeek-V3.1", "Let me see.</think>"),
    ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Let me see.[/THINK]"),
    ("google-gemma-4-31B-it", "<|channel>thought\nLet me see.\n<channel|>"),
    ("ByteDance-Seed-OSS", "<seed:think>Let me see.</seed:think>"),
    (
        "openai-gpt-oss-120b",
        "<|channel|>analysis<|message|>Let me see.<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
]


@pytest.mark.parametrize(("name", "thought"), THINKERS, ids=[row[0] for row in THINKERS])
def test_thinking_is_set_apart_comes_before_the_constraint_and_can_be_switched_off(name, thought):
    stage, schema = stage_of(name), {"type": "array"}
    assert "thinking" in stage.prompter.abilities
    assert read(stage.spec, chat(think=True), thought + "Yes.") == Reply("Yes.", "Let me see.")
    assert stage.read(chat(think=True, schema=schema), thought + "[1]") == Reply("[1]", "Let me see.")
    assert stage.allows(chat(think=True, schema=schema), thought + "[1]")
    assert not stage.allows(chat(think=True, schema=schema), thought + "Yes.")
    assert not stage.allows(chat(think=False, schema=schema), thought + "[1]")
    assert render_text(stage.spec, chat(think=False)) != render_text(stage.spec, chat(think=True))
    assert stage.wander(stage.prepare(chat(think=False, schema={"const": 1})), 0) == Reply("1")
