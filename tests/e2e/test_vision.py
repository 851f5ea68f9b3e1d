"""SmolVLM, converted by `pull`, looks at drawn pictures."""

import base64
import io

import anthropic
import ollama
import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.support import weights
from tests.support.server import Server

COLOUR, WORD = "What color is the background?", "What word is written in the picture?"
# With `image_max_tokens:64` a picture is one tile and its overview, not the 17 that take a CPU a minute.
PICTURE_TOKENS = 128


def drawn(colour, word, size=256):
    image = Image.new("RGB", (size, size), colour)
    ImageDraw.Draw(image).text((size / 2, size / 2), word, "white", ImageFont.load_default(56), anchor="mm")
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


RED_HELLO, BLUE_RIVER = drawn("red", "HELLO"), drawn("blue", "RIVER")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("vision"), MAX_IMAGE_PIXELS=100_000)
    weights.install(server, "smolvlm")
    (projector,) = server.models.glob("*mmproj*")
    text = server.models / "smolvlm.gguf"
    options = ["image_max_tokens:64"]
    server.add_model("quick", text, mmproj=projector.name, options=options, context_size=384)
    server.add_model("blind", text, context_size=256)
    yield server.start()
    server.stop()


def messages(question, *pictures):
    parts = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{p}"}} for p in pictures]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


def ask(server, question, *pictures):
    reply = server.openai.chat.completions.create(
        model="quick", messages=messages(question, *pictures), temperature=0, max_tokens=14
    )
    return reply.choices[0].message.content.lower(), reply.usage


def refusal(response):
    assert response.status_code == 400
    return response.json()["error"]


def test_it_names_the_colour_and_reads_the_word_and_pictures_share_no_cache(server):
    for picture, colour, word in [(RED_HELLO, "red", "hello"), (BLUE_RIVER, "blue", "river")]:
        answer, usage = ask(server, COLOUR, picture)
        assert colour in answer
        assert usage.prompt_tokens > PICTURE_TOKENS
        # Only the template's few tokens stand before the picture.
        assert usage.prompt_tokens_details.cached_tokens < 10
        answer, usage = ask(server, WORD, picture)
        assert word in answer
        assert usage.prompt_tokens_details.cached_tokens > PICTURE_TOKENS


def test_the_ollama_form(server):
    chat = [{"role": "user", "content": COLOUR, "images": [RED_HELLO]}]
    client, options = ollama.Client(server.url), {"temperature": 0, "num_predict": 14}
    assert "red" in client.chat("quick", chat, options=options).message.content.lower()
    assert "river" in client.generate("quick", WORD, images=[BLUE_RIVER], options=options).response.lower()


def test_the_anthropic_form(server):
    source = {"type": "base64", "media_type": "image/png", "data": BLUE_RIVER}
    chat = [
        {"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": COLOUR}]}
    ]
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    reply = client.messages.create(model="quick", messages=chat, max_tokens=14, extra_body={"temperature": 0})
    assert "blue" in reply.content[0].text.lower()
    assert client.messages.count_tokens(model="quick", messages=chat).input_tokens > PICTURE_TOKENS


def test_pictures_count_against_the_context(server):
    error = refusal(server.chat("quick", messages(COLOUR, *[RED_HELLO] * 3)))
    assert error["code"] == "context_length_exceeded"
    assert "384" in error["message"]


def test_text_that_spells_a_picture_marker_stays_text(server):
    _, usage = ask(server, "<__media__> <image> <fake_token_around_image>", RED_HELLO)
    assert PICTURE_TOKENS < usage.prompt_tokens < 1.5 * PICTURE_TOKENS


@pytest.mark.parametrize(
    ("picture", "words"),
    [(drawn("red", "A", 400), "MAX_IMAGE_PIXELS"), ("bm8=", "not a PNG"), (RED_HELLO[:600], "cut off")],
    ids=["large", "text", "cut"],
)
def test_a_bad_picture_is_refused_before_any_stream(server, picture, words):
    assert words in refusal(server.chat("quick", messages(COLOUR, picture), stream=True))["message"]


def test_only_data_urls_are_read(server, tmp_path):
    for url in (f"{server.url}/healthz", (tmp_path / "a.png").as_uri()):
        chat = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        assert "data:" in refusal(server.chat("quick", chat))["message"]


def test_a_model_with_no_projector_refuses_a_picture(server):
    assert "'blind'" in refusal(server.chat("blind", messages(COLOUR, RED_HELLO)))["message"]
