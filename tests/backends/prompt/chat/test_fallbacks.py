"""Variables and pictures that a template refuses."""

import pytest

from backends.errors import WorkerError
from backends.prompt import Picture, Prompter
from backends.protocol import worker_pb2 as pb
from tests.backends.prompt.support import chat, message, spec
from tests.backends.prompt.walks import ByteVocabulary

PICKY = """
{%- if reasoning_effort is defined and reasoning_effort != 'low' %}{{ raise_exception('effort') }}{% endif %}
{%- if 'No' in messages | string %}{{ raise_exception('rude') }}{% endif %}
{{- reasoning_effort }} {{ mood }} {{ (size | default(0)) + 1 }}"""
# Takes only lists of parts, and has pictures only in the user's turn.
USER_PICTURES = """
{%- for m in messages %}({{ m.role }})
{%- for p in m.content %}{{ '<image>' if p.type == 'image' and m.role == 'user' else p.text }}{% endfor %}
{%- for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}
{%- endfor %}"""


def prepared(template, job):
    prompt = Prompter(spec(template), ByteVocabulary("")).prepare(job, 9999, lambda _: 1)
    pieces = (b"#" + item.data if isinstance(item, Picture) else bytes([item]) for item in prompt.items)
    return b"".join(pieces).decode(), prompt.ignored


def with_picture(role, name, **fields):
    return pb.Message(role=role, parts=[pb.Part(text="See"), pb.Part(image=name)], **fields)


@pytest.mark.parametrize(
    ("effort", "size", "text", "ignored"),
    [
        ("low", "1", "low calm 2", []),
        ("medium", "1", " calm 2", ["reasoning_effort"]),
        ("low", "[]", "low calm 1", ["chat_template_kwargs.size"]),
        ("max", "[]", " calm 1", ["reasoning_effort", "chat_template_kwargs.size"]),
    ],
)
def test_only_the_refused_variables_are_left_out(effort, size, text, ignored):
    job = chat(reasoning_effort=effort, template_kwargs_json=f'{{"size": {size}, "mood": "calm"}}')
    assert prepared(PICKY, job) == (text, ignored)


def test_a_refused_chat_is_still_an_error():
    with pytest.raises(WorkerError, match="rude"):
        prepared(PICKY, chat("No", reasoning_effort="medium"))


@pytest.mark.download
@pytest.mark.parametrize(("effort", "ignored"), [("medium", ["reasoning_effort"]), ("high", [])])
def test_a_real_template_with_levels_of_its_own(effort, ignored):
    model = Prompter(spec("tencent-Hy3"), ByteVocabulary(""))
    assert model.tokenize(pb.Tokenize(chat=chat(reasoning_effort=effort).chat)).ignored == ignored


def test_a_tools_pictures_follow_its_results_and_the_prompt_only_grows():
    step = [
        message("user", "Look"),
        message("assistant", calls=[("shot", {}), ("shot", {})]),
        with_picture("tool", b"one", tool_call_id="call00000"),
        with_picture("tool", b"two", tool_call_id="call00001"),
    ]
    before, ignored = prepared(USER_PICTURES, chat(*step))
    assert before.endswith("(tool)See[The picture follows.]" * 2 + "(user)#one#two")
    assert not ignored
    after, _ = prepared(USER_PICTURES, chat(*step, message("assistant", "Nice"), with_picture("user", b"3")))
    assert after == f"{before}(assistant)Nice(user)See#3"


def test_a_picture_of_another_role_becomes_a_note():
    job = chat("Draw", with_picture("assistant", b"old"), with_picture("user", b"new"))
    assert prepared(USER_PICTURES, job) == (
        "(user)Draw(assistant)See[A picture was left out here.](user)See#new",
        ["messages[role=assistant].content[type=image]"],
    )
