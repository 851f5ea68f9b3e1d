import pytest

from backends.errors import WorkerError
from backends.prompt import Picture, Prompter, render_text
from backends.protocol import worker_pb2 as pb
from tests.backends.prompt.support import chat, completion, message, prompter, spec, tool, vocabulary
from tests.backends.prompt.walks import ByteVocabulary

QWEN = "Qwen-Qwen2.5-7B-Instruct"
LLAMA_2 = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }} [/INST]</s>{% endfor %}"
PAIRS = [
    ("qwen2", QWEN),
    ("qwen35", "Qwen3.5-4B"),
    ("llama-bpe", "meta-llama-Llama-3.1-8B-Instruct"),
    ("phi-3", "microsoft-Phi-3.5-mini-instruct"),
    ("gemma-4", "google-gemma-4-31B-it"),
    pytest.param("llama-spm", LLAMA_2, id="llama-2"),
]


def text_of(prompt, name="qwen2"):
    return b"".join(map(vocabulary(name).piece, prompt.items)).decode()


def apples(count):
    return " apple" * count


def talk(text):
    return [
        message("system", text),
        message("user", text, name=text),
        message("assistant", calls=[("look", {text: text})]),
        message("tool", text, tool_call_id="call00000"),
        message("assistant", "Yes"),
        text,
    ]


@pytest.mark.parametrize(("name", "template"), PAIRS)
def test_an_ordinary_chat_has_the_tokens_of_one_pass_and_one_bos(name, template):
    words, job = vocabulary(name), chat(*talk(" if a <b>[0]</b> < 2:\n  é🦙 \U00012399\U00012398p0;"))
    model = prompter(name, template)
    items = model.prepare(job, 4096).items
    one_pass = words.tokenize(render_text(spec(template), job), parse_special=True)
    bos = words.roles.get("bos")
    assert items == ([bos] if words.adds_bos and one_pass[0] != bos else []) + one_pass
    assert model.tokenize(pb.Tokenize(chat=job.chat)).tokens == items
    if words.adds_bos:
        assert items[0] == bos != items[1]


@pytest.mark.parametrize(("name", "template"), PAIRS)
def test_message_text_that_spells_control_tokens_stays_text(name, template):
    words, model = vocabulary(name), prompter(name, template)
    source = spec(template).prompt.jinja.source + "<s></s>"
    special = {**words.control_tokens, **words.user_tokens}
    marks = {text: token for text, token in special.items() if text[0] == "<" and text in source}
    forged = "x".join(marks)

    def structure(text):
        job = chat(*talk(text), tools=[tool("look", {"type": "object", "description": text})])
        prompt = model.prepare(job, 1 << 14)
        assert text in text_of(prompt, name)
        return [token for token in prompt.items if token in marks.values()]

    assert structure(forged) == structure("plain")


def test_a_token_split_over_parts_or_given_as_a_role_stays_text():
    joiner = (
        "{% for m in messages %}<|{{ m.role }}|>{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    )
    parts = [pb.Part(text="<|im_"), pb.Part(text="end|>")]
    prompt = prompter("qwen2", joiner).prepare(chat(pb.Message(role="im_start", parts=parts)), 100)
    assert not set(prompt.items) & set(vocabulary("qwen2").control_tokens.values())


def test_a_bare_completion_is_the_callers_own_markup():
    prompt = prompter("llama-spm").prepare(completion("<s>Hi</s>"), 100)
    assert (prompt.items[0], prompt.items[-1], len(prompt.items)) == (1, 2, 3)
    assert prompter("llama-spm").prepare(completion(""), 100).items == [1]


def test_the_context_must_hold_the_prompt_and_a_token_of_reply():
    model = prompter("qwen2", QWEN)
    assert len(model.prepare(completion(apples(127)), 128).items) == 127
    assert len(model.prepare(completion(apples(128), sampling=pb.Sampling(max_tokens=0)), 128).items) == 128
    with pytest.raises(WorkerError, match=r"is 128 tokens.* holds 128.*model\.yaml") as refusal:
        model.prepare(completion(apples(128)), 128)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "prompt")


@pytest.mark.parametrize("make", [chat, completion])
def test_a_prompt_a_hundred_times_too_long_is_refused_after_a_sample(make, monkeypatch):
    words, seen = vocabulary("qwen2"), []
    model, tokenize = prompter("qwen2", QWEN), words.tokenize
    monkeypatch.setattr(
        words, "tokenize", lambda text, **how: seen.append(len(text)) or tokenize(text, **how)
    )
    with pytest.raises(WorkerError, match=r"about 4[01]\d{4} tokens.* holds 4096"):
        model.prepare(make(apples(409_600)), 4096)
    assert sum(seen) < 50_000


@pytest.mark.parametrize(
    "job", [completion(tokens=[5, -1]), chat(sampling=pb.Sampling(logit_bias={10**7: 1}))]
)
def test_token_ids_are_checked(job):
    with pytest.raises(WorkerError, match="ids run from 0 to"):
        prompter("qwen2", QWEN).prepare(job, 100)


def turns(count):
    pairs = ((f"ask{i}{apples(20)}", message("assistant", f"say{i}{apples(20)}")) for i in range(count))
    return [message("system", "The rule"), *(each for pair in pairs for each in pair), "The last"]


def test_trimming_drops_the_oldest_turns_and_counts_them():
    model, job = prompter("qwen2", QWEN, trim=True), chat(*turns(10), sampling=pb.Sampling(max_tokens=20))
    whole, prompt = model.prepare(job, 4096), model.prepare(job, 256)
    assert whole.trimmed_tokens == 0
    assert prompt.trimmed_tokens == len(whole.items) - len(prompt.items)
    assert prompt.items == model.prepare(chat(turns(10)[0], *turns(10)[13:]), 256).items


def test_trimming_keeps_the_turns_within_n_keep():
    text = text_of(prompter("qwen2", QWEN, trim=True, n_keep=20).prepare(chat(*turns(10)), 256))
    assert [f"ask{i}" in text for i in (0, 1, 9)] == [True, False, True]


def test_trimming_never_parts_a_call_from_its_result():
    steps = [
        each
        for i in range(8)
        for each in (message("assistant", calls=[(f"step{i}", {})]), message("tool", f"got{i}{apples(30)}"))
    ]
    text = text_of(prompter("qwen2", QWEN, trim=True).prepare(chat("The task", *steps), 300))
    kept = [f"step{i}" in text for i in range(8)]
    assert kept == [f"got{i}" in text for i in range(8)] == sorted(kept)
    assert "The task" in text and kept[-1] and not kept[0]


def test_trimming_does_not_cut_the_last_question():
    with pytest.raises(WorkerError, match="even without its older turns"):
        prompter("qwen2", QWEN, trim=True).prepare(chat(*turns(2), apples(300)), 256)


def test_trimming_a_completion_keeps_bos_n_keep_and_the_end():
    job = completion(tokens=[1, *range(100, 400)], sampling=pb.Sampling(max_tokens=10))
    prompt = prompter("llama-spm", trim=True, n_keep=3).prepare(job, 50)
    assert (prompt.items, prompt.trimmed_tokens) == ([1, 100, 101, 102, *range(364, 400)], 261)


def test_a_suffix_fills_in_the_middle():
    model = prompter("starcoder")
    assert "infill" in model.abilities
    prompt = model.prepare(completion("def f(", suffix="):<fim_middle>"), 100)
    assert text_of(prompt, "starcoder") == "<fim_prefix>def f(<fim_suffix>):<fim_middle><fim_middle>"
    assert prompt.items.count(vocabulary("starcoder").roles["fim_mid"]) == 1
    with pytest.raises(WorkerError, match="no fill-in-the-middle tokens"):
        prompter("llama-spm").prepare(completion("a", suffix="b"), 100)


def test_pictures_keep_their_place_and_count_against_the_context():
    parts = [pb.Part(text="a"), pb.Part(image=b"png"), pb.Part(text="b")]
    job = chat(pb.Message(role="user", parts=parts))
    model = Prompter(spec("{{ messages[0].content }}"), ByteVocabulary(""))
    assert model.prepare(job, 64, lambda _: 61).items == [ord("a"), Picture(b"png"), ord("b")]
    with pytest.raises(WorkerError, match="is 64 tokens"):
        model.prepare(job, 64, lambda _: 62)
    with pytest.raises(WorkerError, match="cannot see; it can do: chat, completion"):
        model.prepare(job, 64)


def test_what_a_template_cannot_use_is_listed_as_ignored():
    job = chat(think=True, reasoning_effort="high", template_kwargs_json='{"colour": 1, "messages": []}')
    assert prompter("qwen2", QWEN).prepare(job, 100).ignored == [
        "think",
        "reasoning_effort",
        "chat_template_kwargs.colour",
        "chat_template_kwargs.messages",
    ]


@pytest.mark.parametrize(
    ("template", "ignored"),
    [
        ("name mood {{ messages[0].content }}", ["chat_template_kwargs.mood", "messages[].name"]),
        ("{{ messages[0].name }} {{ mood }} {{ messages[0].content }}", []),
    ],
)
def test_a_word_in_the_templates_text_is_not_a_use(template, ignored):
    job = chat(message("user", "I am Bob", name="Bob"), template_kwargs_json='{"mood": 1}')
    model = prompter("qwen2", template)
    assert model.prepare(job, 100).ignored == model.tokenize(pb.Tokenize(chat=job.chat)).ignored == ignored


def test_a_reply_can_continue_the_last_message():
    job = chat("Hi", message("assistant", "Well,"), continue_last=True)
    assert text_of(prompter("qwen2", QWEN).prepare(job, 100)).endswith("<|im_start|>assistant\nWell,")


def test_a_model_without_a_template_gets_a_transcript_and_a_warning():
    model = prompter("gpt-2")
    assert text_of(model.prepare(chat(), 100), "gpt-2") == "User: Hi\nAssistant:"
    assert "no chat template" in model.warnings[0]


@pytest.mark.parametrize("character", "a !")
def test_a_long_run_of_one_character_does_not_overflow_the_tokenizers_stack(character):
    prompt = prompter("deepseek-llm").prepare(completion(character * 40_000), 1 << 16)
    assert text_of(prompt, "deepseek-llm").endswith(character * 40_000)
