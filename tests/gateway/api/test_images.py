import base64
import io
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from PIL import Image

from gateway.api.images import store
from gateway.errors import YardError
from tests.support import tiny_diffusion
from tests.support.server import Server, wait_for


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    server = Server(folder, IMAGE_PATH=folder / "drawn")
    checkpoint = tiny_diffusion.write_checkpoint(server.models / "tiny.safetensors")
    tiny_diffusion.write_checkpoint(server.models / "part.safetensors", text_encoder=False)
    server.add_model("tiny", checkpoint, step=2, cfg_scale=1)
    yield server.start()
    server.stop()
    checkpoint.unlink()


def draw(server, **fields):
    body = {"model": "tiny", "prompt": "a llama", "size": "32x32", "response_format": "b64_json", **fields}
    return server.http.post("/v1/images/generations", json=body)


def pictures(response):
    return [item["b64_json"] for item in response.raise_for_status().json()["data"]]


def test_the_library_draws_a_png_of_the_size_asked_for(server):
    reply = server.openai.images.generate(
        model="tiny", prompt="a llama", size="72x50", response_format="b64_json"
    )
    image = Image.open(io.BytesIO(base64.b64decode(reply.data[0].b64_json)))
    assert (image.format, image.size) == ("PNG", (72, 50))
    assert np.asarray(image).std() > 10
    [device] = server.workers("tiny")[0]["placement"]["devices"]
    assert device["name"] == "CPU"
    assert device["weights_bytes"] == pytest.approx(
        (server.models / "tiny.safetensors").stat().st_size, rel=0.1
    )


def test_a_url_is_served_from_image_path(server):
    [item] = server.openai.images.generate(model="tiny", prompt="a llama", size="32x32").data
    response = server.http.get(item.url)
    assert response.headers["content-type"] == "image/png"
    assert response.content == (server.folder / "drawn" / item.url.rpartition("/")[2]).read_bytes()
    (server.folder / "drawn" / "mine.png").write_bytes(b"private")
    for name in ("mine.png", "..%2Fserver.log", f"img-{'0' * 32}.png"):
        assert server.http.get(f"/generated-images/{name}").status_code == 404


def test_seed_steps_and_sampler_decide_the_picture(server):
    first, second = pictures(draw(server, seed=7, n=2))
    assert first != second
    assert pictures(draw(server, seed=8)) == [second]
    assert pictures(draw(server, seed=7, step=3)) != [first]
    assert pictures(draw(server)) != pictures(draw(server))
    server.add_model(
        "heun", server.models / "tiny.safetensors", step=2, cfg_scale=1, options=["sampler:Heun"]
    )
    assert pictures(draw(server, model="heun", seed=7)) != [first]
    server.http.post("/backend/shutdown", json={"model": "heun"})


def test_what_cannot_count_is_in_the_receipt(server):
    ignored = draw(server, prompt="a llama|a camel", quality="hd").json()["llamayard"]["ignored"]
    assert sorted(ignored) == ["negative_prompt", "quality"]


def test_a_model_in_parts_reads_both_prompts_and_any_text_is_safe(server):
    encoder = tiny_diffusion.write_text_encoder(server.models / "clip.safetensors")
    options = ["clip_l_path:clip.safetensors"]
    part = server.models / "part.safetensors"
    server.add_model("parts", part, step=1, cfg_scale=3, options=options, parameters={"seed": 1})
    prompts = ["a llama", "a llama", "(wait:...) \0 🦙 <lora:x:1>", "a llama|secret camel"]
    responses = [draw(server, model="parts", prompt=prompt) for prompt in prompts]
    first, again, *others = (pictures(response)[0] for response in responses)
    assert first == again
    assert len({first, *others}) == 3
    assert responses[-1].json()["llamayard"]["ignored"] == []
    server.http.post("/backend/shutdown", json={"model": "parts"})
    encoder.unlink()


def test_a_cancel_stops_a_picture_midway_and_the_worker_serves_on(server):
    before = pictures(draw(server, seed=1))
    [worker] = server.workers("tiny")
    process = psutil.Process(worker["pid"])
    idle_s = sum(process.cpu_times()[:2])
    with ThreadPoolExecutor() as pool:
        # One such picture takes longer than the test may.
        slow = pool.submit(draw, server, size="2048x2048", step=150)
        wait_for(lambda: sum(process.cpu_times()[:2]) > idle_s + 0.5)
        [request] = server.get("/admin/requests")
        server.http.delete(f"/admin/requests/{request['id']}").raise_for_status()
        assert slow.result().json()["error"]["code"] == "request_cancelled"
    assert pictures(draw(server, seed=1)) == before
    assert server.workers("tiny")[0]["pid"] == worker["pid"]


@pytest.mark.parametrize(
    "fields",
    [
        {"size": "big"},
        {"size": "4096x64"},
        {"size": "0x0"},
        {"n": 0},
        {"n": 11},
        {"step": -1},
        {"prompt": " "},
        {"file": "aGk="},
        {"stream": True},
        {"output_format": "webp"},
    ],
)
def test_bad_fields_are_named(server, fields):
    response = draw(server, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *fields)


@pytest.mark.parametrize(
    ("name", "size_bytes", "options", "expected"),
    [
        ("cut", 3_000_000, [], "cut.safetensors"),
        ("odd", None, ["sampler:fastest"], "euler_a"),
        ("lost", None, ["vae_path:lost.yaml"], "lost.yaml"),
        ("mute", None, [], "no text encoder"),
    ],
)
def test_a_failed_load_is_explained(server, name, size_bytes, options, expected):
    weights = server.models / f"{name}.safetensors"
    weights.write_bytes((server.models / "part.safetensors").read_bytes()[:size_bytes])
    server.add_model(name, weights, backend="stablediffusion-ggml", options=options)
    response = draw(server, model=name)
    assert response.status_code == 503
    assert expected in response.json()["error"]["message"]


@pytest.mark.parametrize("bounds", [{"max_images": 3}, {"max_bytes": 35}])
def test_the_folder_is_bounded_and_only_our_files_are_deleted(tmp_path, bounds):
    (tmp_path / "holiday.png").write_bytes(bytes(100))
    names = []
    for age in range(5):
        names += store(tmp_path, [bytes(10)], **bounds)
        os.utime(tmp_path / names[-1], (age, age))
    assert {path.name for path in tmp_path.iterdir()} == {"holiday.png", *names[-3:]}


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(YardError, match="IMAGE_PATH"):
        store(tmp_path / "file" / "images", [b"png"])
