"""What one key cannot do to the others: unload a pinned model, or fetch their images."""

import os

import pytest

from gateway.api import images
from gateway.keys.caller import Caller
from tests.compatibility import canned
from tests.support.server import HI, Server, wait_for
from tests.support.tiny_models import write_tiny_model

ANN, BOB = ({"authorization": f"Bearer {key}"} for key in ("ann", "bob"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("rights"), API_KEY="ann,bob", ADMIN_KEY="admin")
    server.add_scripted("pinned", pinned=True, aliases=["other"])
    server.start().http.headers["authorization"] = "Bearer admin"
    yield server
    server.stop()


def pid(server, model):
    return [worker["pid"] for worker in server.workers(model) if worker["state"] == "ready"]


@pytest.mark.parametrize("name", ["pinned", "PINNED:latest", "other"])
@pytest.mark.parametrize("path", ["/api/chat", "/api/generate"])
def test_an_ordinary_key_cannot_unload_a_pinned_model(server, path, name):
    server.chat("pinned").raise_for_status()
    before = pid(server, "pinned")
    response = server.http.post(path, json={"model": name, "keep_alive": "0s"}, headers=ANN)
    assert (response.status_code, "is pinned" in response.json()["error"]) == (403, True)
    for fields in ({"keep_alive": 0, "messages": HI, "prompt": "Hi"}, {"keep_alive": "1ms"}):
        response = server.http.post(path, json={"model": name, "stream": False, **fields}, headers=ANN)
        assert "keep_alive" in response.json()["llamayard"]["ignored"]
    assert pid(server, "pinned") == before != []


def test_an_admin_can_unload_it(server):
    server.chat("pinned").raise_for_status()
    server.http.post("/api/chat", json={"model": "pinned", "keep_alive": 0}).raise_for_status()
    assert not server.workers("pinned")


def test_only_an_admins_num_ctx_reloads_it(server):
    # An embedder's default context has a cap, so that `num_ctx` can raise it on a machine of any size.
    weights = write_tiny_model(server.models / "long.gguf", context_size=1 << 15, pooling_type=1)
    server.add_model("long", weights, pinned=True, embeddings=True)
    server.http.post("/admin/models/long/load").raise_for_status()
    before, wanted = pid(server, "long"), server.get("/v1/models/long")["max_model_len"] + 256
    body = {"model": "long", "options": {"num_ctx": wanted}}
    receipt = server.http.post("/api/chat", json=body, headers=ANN).json()["llamayard"]
    assert (receipt["ignored"], pid(server, "long")) == (["options.num_ctx"], before)
    server.http.post("/api/chat", json=body).raise_for_status()
    assert pid(server, "long") != before


def test_a_worker_that_never_expires_goes_with_its_config(server):
    names = ("deleted", "disabled", "unpinned", "broken", "touched")
    paths = {name: server.add_scripted(name, pinned=True) for name in names}
    paths["kept"] = server.add_scripted("kept", keep_alive=-1)
    for name in paths:
        server.chat(name).raise_for_status()
    paths["broken"].write_text("name: broken\n\tpinned")
    os.utime(paths["touched"])
    paths["deleted"].unlink()
    paths["kept"].unlink()
    server.add_scripted("disabled", pinned=True, disabled=True)
    server.add_scripted("unpinned")
    wait_for(lambda: {each["model"] for each in server.workers()} & paths.keys() == {"broken", "touched"}, 30)


def test_an_image_needs_the_key_that_drew_it(server):
    [name] = images.store(server.state / "images", [b"png"], owner=Caller("API_KEY", "scope"))
    assert server.http.get(f"/generated-images/{name}", headers=ANN).content == b"png"
    for spelling in (name, name[:36] + ".png"):
        assert server.http.get(f"/generated-images/{spelling}", headers=BOB).status_code == 404
    [older] = images.store(server.state / "images", [b"old"])
    assert server.http.get(f"/generated-images/{older}", headers=BOB).content == b"old"


def test_where_no_key_is_required_an_images_link_needs_none(serve):
    server = serve(ADMIN_KEY="ann", PYTHON_BACKENDS=f"canned:{canned.__file__}:CannedBackend")
    server.add_model("canned", backend="canned")
    drawn = server.http.post("/v1/images/generations", json={"model": "canned", "prompt": "a"}, headers=ANN)
    assert server.http.get(drawn.json()["data"][0]["url"]).content == b"picture"
