"""Pictures and files that a model cannot use, on a tiny text model and on a scripted one that sees."""

import base64

import pytest

from tests.support.dialects import PAINT, PICTURE, job_in, refusal
from tests.support.server import HI
from tests.support.tiny_models import write_tiny_model

URL = f"data:image/png;base64,{PICTURE}"
PDF = base64.b64encode(b"%PDF-1.7").decode()
CHAT_PICTURE = {"type": "image_url", "image_url": {"url": URL}}
LATER = [{"role": "assistant", "content": "Done"}, *HI]


@pytest.fixture(scope="module")
def blind(dialects, tmp_path_factory):
    weights = write_tiny_model(tmp_path_factory.mktemp("blind") / "blind.gguf", context_size=8192)
    dialects.add_model("blind", weights)
    return "blind"


def chat(part):
    call = {"id": "c", "function": {"name": "look"}}
    result = {"role": "tool", "tool_call_id": "c", "content": [part]}
    return "/v1/chat/completions", "messages", [{"role": "assistant", "tool_calls": [call]}, result]


def responses(part):
    call = {"type": "function_call", "call_id": "c", "name": "look"}
    return (
        "/v1/responses",
        "input",
        [call, {"type": "function_call_output", "call_id": "c", "output": [part]}],
    )


def anthropic(kind, data):
    block = {"type": kind, "source": {"type": "base64", "data": data}}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look"}]}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [block]}
    return "/v1/messages", "messages", [call, {"role": "user", "content": [result]}]


def ollama():
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "look"}}]}
    return "/api/chat", "messages", [call, {"role": "tool", "images": [PICTURE]}]


RESULTS = {
    "messages[].content[].image_url": chat(CHAT_PICTURE),
    "messages[].content[type=file]": chat({"type": "file", "file": {"file_data": PDF}}),
    "input[].output[].image_url": responses(
        {"type": "input_image", "image_url": "https://example.invalid/a"}
    ),
    "input[].output[type=input_file]": responses({"type": "input_file", "file_data": PDF}),
    "messages[].content[].content[].source.data": anthropic("image", PICTURE),
    "messages[].content[].content[type=document]": anthropic("document", PDF),
    "messages[].images[]": ollama(),
}


@pytest.mark.parametrize("name", RESULTS)
def test_picture_or_pdf_in_a_tool_result_is_reported_on_every_turn(dialects, blind, name):
    path, field, turn = RESULTS[name]
    limits = {"max_tokens": 1, "max_output_tokens": 1, "options": {"num_predict": 1}, "stream": False}
    for later in ([], LATER):
        reply = dialects.http.post(path, json={"model": blind, field: [*HI, *turn, *later], **limits})
        assert reply.status_code == 200, reply.text
        assert name in reply.json()["llamayard"]["ignored"]


def test_stored_picture_is_reported_on_later_turns_of_a_text_model(dialects, blind):
    turn = [*HI, *responses({"type": "input_image", "image_url": URL})[2]]
    for first_model, name in ((blind, "input[].output[].image_url"), ("hello", "input")):
        reply = dialects.openai.responses.create(model=first_model, input=turn, max_output_tokens=1)
        for _ in range(2):
            reply = dialects.openai.responses.create(
                model=blind, input="Hi", previous_response_id=reply.id, max_output_tokens=1
            )
            assert reply.llamayard["ignored"] == [name]


def test_only_a_plain_question_about_a_picture_is_refused(dialects, blind):
    shown = {"role": "user", "content": [CHAT_PICTURE]}
    assert "cannot see" in refusal(dialects.chat(blind, [*HI, LATER[0], shown]))["message"]
    after_result = [*HI, *chat({"type": "text", "text": "ok"})[2], shown]
    many = {"role": "user", "content": [CHAT_PICTURE] * 65}
    for messages, tools in (([many, *LATER], []), ([shown, *HI], []), (after_result, []), ([shown], [PAINT])):
        reply = dialects.chat(blind, messages, tools=tools, max_tokens=1).raise_for_status().json()
        assert reply["llamayard"]["ignored"] == ["messages[].content[].image_url"]


def test_model_that_sees_gets_pictures_and_text_files_but_a_note_for_a_pdf(dialects):
    notes = {
        "filename": "a.txt",
        "file_data": "data:text/plain;base64," + base64.b64encode(b"Pears").decode(),
    }
    files = [{"type": "file", "file": file} for file in (notes, {"filename": "a.pdf", "file_data": PDF})]
    reply = dialects.chat("echo", [*HI, {"role": "tool", "content": [CHAT_PICTURE, *files]}]).json()
    assert job_in(reply["choices"][0]["message"]["content"])["chat"]["messages"][1]["parts"] == [
        {"image": PICTURE},
        {"text": "a.txt\nPears\n"},
        {"text": "[The file a.pdf was left out here, because you cannot read it.]"},
    ]
    assert reply["llamayard"]["ignored"] == ["messages[].content[type=file]"]
