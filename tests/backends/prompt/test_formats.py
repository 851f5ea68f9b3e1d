"""Every chat template in llama.cpp's source, and made-up ones, against what it writes itself."""

import functools
import json
import re

import jsonschema
import pytest

from backends.prompt import render_text
from backends.prompt.reply.scanner import is_whole_json
from backends.protocol import worker_pb2 as pb
from tests.backends.prompt.support import Reply, chat, message, read, read_pieces, tool
from tests.backends.prompt.walks import Stage
from tests.support import llama_source

pytestmark = pytest.mark.download

# These have no tool-call format.
GENERIC = {
    "HuggingFaceTB-SmolLM3-3B",
    "google-gemma-2-2b-it",
    "llama-cpp-rwkv-world",
    "microsoft-Phi-3.5-mini-instruct",
}
# These are for speech, or want a language in each message.
NOT_FOR_CHAT = {
    "MiniMaxAI-MiniMax-Music3-tts",
    "Qwen3-ASR",
    "Zyphra-ZONOS3-Mini-tts",
    "google-translategemma-4b-it",
    "hexgrad-Kokoro-82M-tts",
    "n4ze3m-tiny-voca-tts",
}
# These cannot render a call beside text, or at all, but their models have a format. It goes in as text.
WRITTEN_AS_TEXT = {
    "LFM2-8B-A1B": '<|tool_call_start|>[get_time(), edit(text="a", line=1)]<|tool_call_end|>',
    "LFM2.5-Instruct": '<|tool_call_start|>[get_time(), edit(text="a", line=1)]<|tool_call_end|>',
    "ibm-granite-granite-3.3-2B-Instruct": '<|tool_call|>[{"name": "get_time", "arguments": {}}, ',
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "<｜tool▁call▁begin｜>function<｜tool▁sep｜>get_time\n",
}
# These have a call format, but no place for the tools.
LISTS_NO_TOOLS = {
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek-ai-DeepSeek-V3.1",
}
# These space, quote or escape their JSON in a way that the grammar replaces with its own.
OTHER_JSON_LAYOUT = {
    "Apriel-1.6-15b-Thinker-fixed",
    "CohereForAI-c4ai-command-r-plus-tool_use",
    "Reka-Edge",
    "thinkingmachines-Inkling",
    "thinkingmachines-Inkling-2-Small",
    "unsloth-Apriel-1.5",
}


def template(call, before="", between="", after="", thought="<plan>|</plan>", prompt=""):
    opening, closing = thought.split("|")
    return (
        "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}<{{ m.role }}>"
        f"{{% if m.reasoning_content %}}{opening}{{{{ m.reasoning_content }}}}{closing}{{% endif %}}"
        f"{{{{ m.content }}}}{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}"
        f"{{% set f = c.function %}}{call}{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}"
        f"{after}{{% endif %}}<|end|>{{% endfor %}}<assistant>{prompt}"
    )


MADE_UP = {
    "object": template('<do>{"verb": "{{ f.name }}", "with": {{ f.arguments | tojson }}}</do>', between="; "),
    "list": template("{{ f | tojson }}", "@@run [", ", ", "] @@done", prompt="<plan>"),
    "name": template(
        "<go id={{ c.id }} fn={{ f.name }}>{{ f.arguments | tojson }}</go>", "<all>", "", "</all>"
    ),
    "tags": template(
        "<use {{ f.name }}>{% for k, v in f.arguments.items() %}<set {{ k }}>"
        "{{ v if v is string else v | tojson }}</set>{% endfor %}</use>",
        thought="[MUSE]|[/MUSE]",
    ),
}
RENDER_CALLS = [
    "Apertus-8B-Instruct",
    "Apriel-1.6-15b-Thinker-fixed",
    "Bielik-11B-v3.0-Instruct",
    "ByteDance-Seed-OSS",
    "Cohere2MoE",
    "CohereForAI-c4ai-command-r-plus-tool_use",
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use",
    "GLM-4.6",
    "GLM-4.7-Flash",
    "GigaChat3-10B-A1.8B",
    "GigaChat3.1-10B-A1.8B",
    "IFM-K2-Horizon",
    "Kimi-K2-Instruct",
    "Kimi-K2-Thinking",
    "Kimi-K3",
    "LFM2.5-8B-A1B",
    "LFM2.5-VL",
    "LFM3",
    "MiMo-VL",
    "MiniMax-M1",
    "MiniMax-M2",
    "MiniMax-M3",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "NVIDIA-Nemotron-Nano-v2",
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "Qwen-QwQ-32B",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "Reka-Edge",
    "Spark2.5",
    "StepFun3.5-Flash",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek-ai-DeepSeek-V3.1",
    "deepseek-ai-DeepSeek-V3.2",
    "deepseek-ai-DeepSeek-V4-Flash-0731",
    "deepseek-ai-DeepSeek-V4",
    "fireworks-ai-llama-3-firefunction-v2",
    "google-gemma-4-31B-it",
    "ibm-granite-granite-4.0",
    "ibm-granite-granite-4.1",
    "inclusionai-ling-3.0-flash",
    "llama-cpp-deepseek-r1",
    "llm-jp-llm-jp-4.1-8b-thinking",
    "meetkai-functionary-medium-v3.1",
    "meetkai-functionary-medium-v3.2",
    "meta-llama-Llama-3.1-8B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct",
    "meta-llama-Llama-3.3-70B-Instruct",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "moonshotai-Kimi-K2",
    "muse-glimmer",
    "muse-spark",
    "openai-gpt-oss-120b",
    "openbmb-MiniCPM5-1B",
    "poolside-Laguna-S-2.1",
    "poolside-Laguna-XS-2.1",
    "poolside-Laguna-XS.2",
    "tencent-Hy3",
    "thinkingmachines-Inkling-2-Small",
    "thinkingmachines-Inkling",
    "unsloth-Apriel-1.5",
    "unsloth-mistral-Devstral-Small-2507",
    "upstage-Solar-Open-100B",
]
NAMES = [*RENDER_CALLS, *WRITTEN_AS_TEXT, *MADE_UP]

PLACE = {
    "type": "object",
    "properties": {"x": {"type": "integer"}, "id": {"type": "string"}},
    "required": ["x"],
}
PROPERTIES = {
    "text": {"type": "string"},
    "line": {"type": "integer", "minimum": 0, "maximum": 99},
    "scale": {"type": "number"},
    "dry": {"type": "boolean"},
    "zip": {"type": "string"},
    "mode": {"type": "string", "enum": ["add", "cut"]},
    "places": {"type": "array", "items": PLACE, "maxItems": 2},
    "origin": PLACE,
}
EDIT = {
    "type": "object",
    "properties": {key: {**schema, "description": "Some"} for key, schema in PROPERTIES.items()},
    "required": ["text", "line"],
}
SCHEMAS = {"edit": EDIT, "get_time": {"type": "object", "properties": {}}}
TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]
CLOSERS = "</parameter> </arg_value> </param> </set> </text> </atem:parameter> </ifm|arg_value> </function>"
AWKWARD = f"Zürich 🦙 \"}}\", it's ('a', b=1) C:\\new\n  {CLOSERS.replace(' ', ' x ')}\n</parameter>\nend"
CALLS = [
    (
        "edit",
        {
            "text": AWKWARD,
            "line": 3,
            "scale": -1.5,
            "dry": True,
            "zip": "8001",
            "places": [{"x": 1, "id": "7"}, {"x": 2, "id": "], '"}],
            "origin": {"x": 0},
        },
    ),
    ("get_time", {}),
    ("edit", {"text": "", "line": 0, "dry": False, "places": []}),
]
# The tokens at which models stop, and what follows a call where the template has no such token.
TURN_END = re.compile(
    r"<\|(?:im_end|eot_id|eom_id|eot|call|calls|end|end_of_text|end_of_msg|END_OF_TURN_TOKEN|observation|role_end"
    r"|content_model_end_sampling|ifm\|im_end|endoftext)\|>|<｜end▁of▁sentence｜>|<｜hy_eos|\[e~\["
    r"|\[TOOL_RESULTS\]|<seed:eos>|<end_of_sentence>|\n<SPECIAL_12>|</assistant>|(?<=<\|tools_suffix\|>)"
    r"|(?<=\})<\|message_sep\|>|(?<=\]```)|<｜Tool｜>|<\|tool_response>|<sep>"
)


@functools.cache
def stage_of(name):
    return Stage(MADE_UP.get(name, name))


def plan_of(name, job):
    return stage_of(name).prompter._planner.chat(job, []).plan


def history(calls):
    results = [message("tool", f"result-{i}", tool_call_id=f"call0000{i}") for i in range(len(calls))]
    return ["A question", message("assistant", calls=calls), *results]


def written(name, calls):
    """The calls as the template writes them, up to the end of the turn."""
    row = plan_of(name, chat(tools=TOOLS)).formats[0]
    turn = render_text(stage_of(name).spec, chat(*history(calls), tools=TOOLS)).partition("A question")[2]
    opening = " to=functions" if row.name == "harmony" else (row.open or row.mark).strip("\n")
    start = turn.index(opening or (calls[0][0] if row.after_name else '{"name"'))
    return turn[start : TURN_END.search(turn, start + 1).start()]


def test_the_exceptions_are_templates_that_cannot_render_a_call():
    names = llama_source.chat_template_names()
    assert names == sorted([*RENDER_CALLS, *WRITTEN_AS_TEXT, *GENERIC, *NOT_FOR_CHAT])
    for name in names:
        detected = stage_of(name).prompter._planner.templates.renderer(has_tools=True).detected
        assert detected._renders_calls == (name in RENDER_CALLS), name


@pytest.mark.parametrize("name", sorted(GENERIC))
def test_a_template_without_a_format_is_reported_as_generic(name):
    assert stage_of(name).prepare(chat(tools=TOOLS)).tool_format == "generic"
    assert stage_of(name).prepare(chat()).tool_format == ""


@pytest.mark.parametrize("name", NAMES)
def test_the_templates_own_calls_are_read_back(name):
    stage, job = stage_of(name), chat(tools=TOOLS, think=False)
    prompt, text = stage.prepare(job), render_text(stage.spec, job)
    assert prompt.tool_format == "native"
    assert "Does edit" in text
    assert ("You can call these tools" in text) == (name in LISTS_NO_TOOLS)
    for calls in [CALLS] if plan_of(name, job).formats[0].parallel else [[call] for call in CALLS]:
        reply, expected = written(name, calls), Reply(calls=calls, finish="tool_calls")
        assert read(stage.spec, job, reply) == expected
        assert read_pieces(prompt.reader(), stage.tokens(reply)) == expected
    shown = render_text(stage.spec, chat(*history(CALLS), tools=TOOLS))
    assert all(f"result-{index}" in shown for index in range(len(CALLS)))


@pytest.mark.parametrize(("name", "call"), WRITTEN_AS_TEXT.items())
def test_history_is_in_the_models_format_even_if_the_template_drops_calls(name, call):
    calls = [("get_time", {}), ("edit", {"text": "a", "line": 1})]
    assert call in render_text(stage_of(name).spec, chat(*history(calls), tools=TOOLS))


@functools.cache
def one_name_for_each_format():
    return {plan_of(name, chat(tools=TOOLS)).formats[0]: name for name in NAMES}.values()


@pytest.mark.parametrize("name", NAMES)
def test_the_grammar_forces_valid_calls_and_allows_the_templates_own(name):
    stage, job = stage_of(name), chat(tools=TOOLS, tool_choice=pb.TOOL_CHOICE_REQUIRED, think=False)
    prompt = stage.prepare(job)
    for seed in range(2 if name in one_name_for_each_format() else 0):
        reply = stage.wander(prompt, seed)
        assert (reply.finish, reply.text) == ("tool_calls", "")
        for called, arguments in reply.calls:
            jsonschema.validate(arguments, SCHEMAS[called])
    row = plan_of(name, job).formats[0]
    # JSON has one layout under a grammar, which need not be the template's.
    if row.arguments not in ("json", "gemma"):
        calls = [("edit", {"text": AWKWARD, "line": 3, "mode": "cut"}), ("get_time", {})]
        reply = written(name, calls)
        assert stage.allows(job, reply) or stage.allows(job, reply + "\n") or stage.allows(job, "\n" + reply)
        assert not stage.allows(job, reply.replace("cut", "cat"))
        assert stage.read(job, reply).calls == calls


@pytest.mark.parametrize("name", NAMES)
def test_an_open_call_is_held_in_the_templates_own_notation(name):
    stage, job = stage_of(name), chat(tools=TOOLS, think=False)
    reply = written(name, [("edit", {"line": 3, "dry": True, "text": AWKWARD, "mode": "cut"})])
    if name not in OTHER_JSON_LAYOUT:
        assert stage.first_refused(job, reply) is None
    assert stage.first_refused(job, reply.replace("cut", "cat"))
    assert stage.first_refused(job, written(name, [("edit", {"text": "a"})]))


@pytest.mark.parametrize("choice", [pb.TOOL_CHOICE_AUTO, pb.TOOL_CHOICE_REQUIRED])
@pytest.mark.parametrize("parallel", [True, False])
def test_no_cut_in_any_format_makes_half_a_call_look_whole(choice, parallel):
    calls = [("edit", {"text": 'a "b"\nü', "line": 31, "dry": True, "places": [{"x": 1}], "scale": 1.5})]
    job = chat(tools=TOOLS, think=False, tool_choice=choice, parallel_tool_calls=parallel)
    for name in one_name_for_each_format():
        prompt, data = stage_of(name).prepare(job), written(name, calls).encode()
        row = plan_of(name, job).formats[0]
        if row.arguments == "gemma" and choice == pb.TOOL_CHOICE_REQUIRED:
            # The grammar has JSON in the place of this notation.
            data = row.write(calls).encode()
        for cut in range(len(data)):
            reply = read_pieces(prompt.reader(), [data[:cut]], cut_short=True)
            if reply.finish != "length":
                assert (reply.finish, reply.calls) == ("tool_calls", calls), (name, data[:cut])
            elif reply.calls and is_whole_json(reply.calls[0][1]):
                assert json.loads(reply.calls[0][1]) == calls[0][1], (name, data[:cut])


def test_nested_elements_are_held_to_their_schema():
    stage, job = stage_of("MiniMax-M3"), chat(tools=TOOLS, tool_choice=pb.TOOL_CHOICE_REQUIRED, think=False)
    assert stage.allows(job, written("MiniMax-M3", CALLS))
    assert not stage.allows(job, written("MiniMax-M3", CALLS).replace("<x>2", "<x>b"))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (r"""text='a\n\x41\u00e9\d\'', line=None""", {"text": "a\nAé\\d'", "line": None}),
        ("text='it's', places=(1, 'a)'),", {"text": "it's", "places": [1, "a)"]}),
        (' text = "say "hi" now" , dry=true ', {"text": 'say "hi" now', "dry": True}),
    ],
)
def test_python_calls_are_read_as_models_write_them(arguments, expected):
    reply = f"<|tool_call_start|>[edit({arguments})]<|tool_call_end|>Done"
    assert read(stage_of("LFM2.5-VL").spec, chat(tools=TOOLS), reply) == Reply(
        "Done", calls=[("edit", expected)], finish="tool_calls"
    )


def test_a_closing_tag_in_the_middle_of_a_line_never_ends_a_value_on_lines_of_its_own():
    calls = [
        (
            "edit",
            {"text": 'xml = "<parameter=a>1</parameter><parameter=b>2</parameter></function>"', "line": 1},
        )
    ]
    stage, reply = stage_of("Qwen3-Coder"), written("Qwen3-Coder", calls)
    for choice in (pb.TOOL_CHOICE_AUTO, pb.TOOL_CHOICE_REQUIRED):
        assert read(stage.spec, chat(tools=TOOLS, tool_choice=choice), reply).calls == calls
    assert stage.allows(chat(tools=TOOLS, tool_choice=pb.TOOL_CHOICE_REQUIRED), reply)


# What a model writes after its prompt, where that is not `<think>`: a thought, and then an answer.
REPLIES = {
    "Apertus-8B-Instruct": "<|inner_prefix|>Hm.<|inner_suffix|>@",
    "Apriel-1.6-15b-Thinker-fixed": "Hm.\n[BEGIN FINAL RESPONSE]\n@",
    "unsloth-Apriel-1.5": "Here are my reasoning steps:\nHm.\n[BEGIN FINAL RESPONSE]\n@[END FINAL RESPONSE]",
    "IFM-K2-Horizon": "Hm.</ifm|think>@",
    "Kimi-K3": (
        "Hm.<|close|>think<|sep|><|open|>response<|sep|>@<|close|>response<|sep|><|close|>message<|sep|>"
    ),
    "MiniMax-M3": "<mm:think>Hm.</mm:think>@",
    "muse-glimmer": " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>@",
    "muse-spark": " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>@",
    "thinkingmachines-Inkling": (
        "<|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>@<|end_message|>"
    ),
    "thinkingmachines-Inkling-2-Small": (
        "<|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>@"
    ),
    "upstage-Solar-Open-100B": "<|think|>Hm.<|end|><|begin|>assistant<|content|>@<|end|>",
    "tencent-Hy3": "Hm.</think:opensource>@",
    "object": "<plan>Hm.</plan>@",
    "list": "Hm.</plan>@",
    "tags": "[MUSE]Hm.[/MUSE]@",
}


@pytest.mark.parametrize(("name", "reply"), REPLIES.items(), ids=list(REPLIES))
def test_thoughts_and_markers_stay_out_of_the_text(name, reply):
    stage, options = stage_of(name), {"think": True, "reasoning_effort": "high"}
    assert "thinking" in stage.prompter.abilities
    for job in (chat(**options), chat(tools=TOOLS, **options)):
        assert read(stage.spec, job, reply.replace("@", "Yes <.")) == Reply("Yes <.", "Hm.")
        assert stage.read(job, reply.replace("@", "Yes")) == Reply("Yes", "Hm.")
    job, constrained = chat(schema={"type": "array"}, **options), reply.partition("@")[0] + "[1]"
    assert stage.allows(job, constrained)
    assert stage.read(job, constrained) == Reply("[1]", "Hm.")
    assert stage.wander(stage.prepare(chat(think=False, schema={"const": 1})), 0) == Reply("1")


@pytest.mark.parametrize("name", NAMES)
def test_a_template_that_writes_thoughts_has_its_markers_known(name):
    stage = stage_of(name)
    turn = message("assistant", calls=CALLS[1:2], reasoning="A thought")
    text = render_text(stage.spec, chat("Ask", turn, history(CALLS[1:2])[-1], tools=TOOLS))
    if "A thought" in text:
        thinking = stage.prompter._planner.templates.renderer(has_tools=True).thinking
        assert text.partition("A thought")[2].lstrip().startswith(thinking.close)


def test_granites_response_tags_are_markers_only_where_its_prompt_asks_for_them():
    stage, tagged = stage_of("ibm-granite-granite-3.3-2B-Instruct"), "<response>[1]</response>"
    assert read(stage.spec, chat(think=True), f"<think>Hm.</think>{tagged}") == Reply("[1]", "Hm.")
    assert read(stage.spec, chat("Write <response></response>"), tagged) == Reply(tagged)
    job, reply = chat(think=True, schema={"type": "array"}), "<think>Hm.</think><response>[1]"
    assert stage.allows(job, reply)
    assert stage.read(job, reply) == Reply("[1]", "Hm.")
    assert stage.allows(chat(schema={"type": "array"}), "[1]")


def test_apertus_is_switched_off_by_its_template_alone():
    text = render_text(stage_of("Apertus-8B-Instruct").spec, chat(think=False))
    assert "Deliberation: disabled" in text
    assert text.endswith("<|assistant_start|>")


@pytest.mark.parametrize("called", ["files", "files:read", "files:read:all"])
def test_a_tools_name_may_hold_the_character_that_follows_names(called):
    job = chat(tools=[tool(name, {}) for name in ("files", "files:read", "files:read:all")])
    reply = written("Kimi-K2-Instruct", CALLS[1:2]).replace("get_time", called)
    assert read(stage_of("Kimi-K2-Instruct").spec, job, reply).calls == [(called, {})]


def test_a_thinking_tag_for_another_effort_is_followed():
    job = chat(reasoning_effort="low")
    assert read(stage_of("IFM-K2-Horizon").spec, job, "Hm.</ifm|think_faster>Yes") == Reply("Yes", "Hm.")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("meetkai-functionary-medium-v3.2", "all\nSo >>> x\n>>>"),
        ("muse-glimmer", " to=user<|message|>So >>> x<|eom|><|start|>assistant"),
        ("thinkingmachines-Inkling", "<|content_text|>So >>> x<|end_message|><|message_model|>"),
        ("upstage-Solar-Open-100B", "<|content|>So >>> x<|end|><|begin|>assistant"),
    ],
)
def test_a_message_of_text_may_come_before_the_calls(name, text):
    stage, job = stage_of(name), chat(tools=TOOLS, think=False)
    expected = Reply("So >>> x", calls=CALLS, finish="tool_calls")
    assert read(stage.spec, job, text + written(name, CALLS)) == expected
    strict = chat(tools=[tool(each, schema, strict=True) for each, schema in SCHEMAS.items()], think=False)
    reply = text.replace("So >>> x", "So") + written(name, CALLS[1:2])
    assert stage.allows(strict, reply)
    assert stage.read(strict, reply) == Reply("So", calls=CALLS[1:2], finish="tool_calls")
