"""What the Hub says and expects, beyond its listings."""

import asyncio
import json
import random
import threading
import time

import pytest
from huggingface_hub import constants

from gateway.catalog import Catalog
from gateway.gallery.install import download
from gateway.gallery.resolve import hub, hub_listing
from gateway.net import fetch, uris, url_policy
from gateway.net.url_policy import CLIENT, PUBLIC
from gateway.settings import Settings
from scripts import check_gallery
from tests.support.file_host import sha256

TREE, FILE = "/api/models/org/m/tree/main", "/org/m/resolve/main/m.gguf"
DATA = random.Random(0).randbytes(2500)


@pytest.mark.parametrize("path", [TREE, FILE])
@pytest.mark.parametrize(
    ("name", "value"), [("ratelimit", '"api";r=0;t={}'), ("retry-after", "{}")], ids=["hub", "http"]
)
def test_a_rate_limit_is_waited_for_unless_it_is_long(yard, host, gguf, monkeypatch, path, name, value):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(fetch.asyncio, "sleep", lambda s: sleep((waits.append(s) or 0) if s >= 7 else s))
    host.put_repository("org/m", {"m.gguf": gguf})
    host.faults[path], host.headers[path][name] = [429], value.format(240)
    assert "Try again in 240 s, or set HF_TOKEN" in str(yard.refusal("org/m")) and len(host.gets(path)) == 1
    host.faults[path], host.headers[path][name] = [429], value.format(7)
    yard.install("org/m")
    assert waits == [7]


@pytest.mark.parametrize("path", [TREE, FILE])
def test_the_hubs_reason_is_passed_on(yard, host, gguf, path):
    host.put_repository("org/m", {"m.gguf": gguf})
    host.faults[path], host.headers[path]["x-error-message"] = [403], "Your request is awaiting a review."
    assert "HTTP 403 (Your request is awaiting a review.)" in str(yard.refusal("org/m"))


@pytest.mark.parametrize("reference", ["org/m", "hf://org/m/m.gguf"])
def test_a_file_too_large_for_one_response_comes_in_ranges(yard, host, other_host, monkeypatch, reference):
    monkeypatch.setattr(download, "RANGE_BYTES", 1000)
    host.put_repository("org/m", {"m.gguf": DATA})
    host.redirects[FILE], other_host.max_response_bytes = other_host.put("/blob", DATA), 1000
    other_host.faults["/blob"] = [None, ("cut", 100), 404]
    yard.refusal(reference)
    yard.install(reference)
    asked = [headers["range"].removeprefix("bytes=") for headers in other_host.gets("/blob")]
    assert asked == ["0-999", "1000-1999", "1100-2099", "1100-2099", "2100-"]
    assert (yard.models / "m.gguf").read_bytes() == DATA


@pytest.mark.parametrize("honours_range", [True, False])
@pytest.mark.parametrize("data", [b"", DATA], ids=["empty", "full"])
def test_a_hub_file_of_unknown_size(yard, host, monkeypatch, honours_range, data):
    monkeypatch.setattr(download, "RANGE_BYTES", 1000)
    host.honours_range = honours_range
    yard.install({"name": "a", "files": [{"filename": "a.bin", "uri": host.put(FILE, data)}]})
    assert (yard.models / "a.bin").read_bytes() == data


@pytest.mark.parametrize(
    ("uri", "path"),
    [
        ("hf://o/r@v1/a/m.gguf", "o/r/resolve/v1/a/m.gguf"),
        ("hf://models/o/r@v1/m.gguf", "o/r/resolve/v1/m.gguf"),
        ("hf://datasets/o/r@v1/m.gguf", "datasets/o/r/resolve/v1/m.gguf"),
        ("huggingface://o/r@refs/pr/3/m.gguf", "o/r/resolve/refs%2Fpr%2F3/m.gguf"),
        ("hf://o/r@a%2Fb/m.gguf", "o/r/resolve/a%2Fb/m.gguf"),
    ],
)
def test_a_revision_before_the_path(uri, path):
    assert uris.resolve(uri, Settings()) == f"{uris.hub_endpoint()}/{path}"
    assert uris.file_name(uri) == "m.gguf" and hub.parse(uri) is None


@pytest.mark.parametrize("revision", ["refs/pr/3", "release/1.0", "v1.x"])
def test_a_revision_alone_means_the_repository(revision):
    assert hub.parse(f"hf://o/r@{revision}") == hub.Reference("o/r", "", revision)


@pytest.mark.parametrize("prefix", ["hf://", ""])
def test_a_file_is_pulled_at_its_revision(yard, host, gguf, prefix):
    host.put("/org/m/resolve/v1/q4/tiny.gguf", gguf)
    assert yard.install(f"{prefix}org/m@v1/q4/tiny.gguf") == "tiny"
    assert Catalog(yard.settings).find("tiny").weights.read_bytes() == gguf


def test_a_clients_download_follows_the_hub_to_its_cdn_through_the_proxy(yard, host, other_host, monkeypatch):
    async def no_dns(*_):
        raise OSError

    monkeypatch.setattr(url_policy, "lookup", no_dns)
    monkeypatch.setenv("https_proxy", other_host.url)
    monkeypatch.setenv("no_proxy", "")
    host.redirects[FILE] = cdn = "https://cdn.invalid.hf.co/blob"
    yard.refusal("hf://org/m/m.gguf", CLIENT)
    tunnels = {(method, path, headers["authorization"]) for method, path, headers in other_host.requests}
    assert tunnels == {("CONNECT", "cdn.invalid.hf.co:443", None)}
    assert not url_policy.is_trusted(cdn, PUBLIC, yard.settings)
    for url in ("https://nothf.co/", "https://a.hf.co.invalid/", "http://a.hf.co/", "https://a.hf.co:8080/"):
        assert not url_policy.is_trusted(url, CLIENT, yard.settings)


def test_which_token_is_sent(yard, host, gguf, monkeypatch, tmp_path):
    def sent():
        yard.install("org/m")
        return host.gets(TREE)[-1]["authorization"]

    host.put_repository("org/m", {"m.gguf": gguf})
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/token").write_text("hf_saved\r\n")
    monkeypatch.setenv("HUGGINGFACE_HUB_TOKEN", "hf_localai")
    assert sent() == "Bearer hf_test"
    monkeypatch.delenv("HF_TOKEN")
    assert sent() == "Bearer hf_localai"
    monkeypatch.delenv("HUGGINGFACE_HUB_TOKEN")
    assert sent() == "Bearer hf_saved"
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    assert sent() is None
    assert {path for _, path, _ in host.requests} == {TREE, FILE}


def test_the_token_does_not_follow_a_listing_to_another_host(yard, host, other_host, gguf):
    tree = host.put_repository("org/m", {"m.gguf": gguf})
    host.put(TREE, "[]")
    host.headers[TREE]["link"] = f'<{other_host.put("/next", json.dumps(tree))}>; rel="next"'
    yard.install("org/m")
    assert [headers["authorization"] for headers in other_host.gets("/next")] == [None]


def test_a_listing_has_an_end(yard, host, monkeypatch):
    monkeypatch.setattr(hub_listing, "MAX_PAGES", 3)
    host.headers[TREE]["link"] = f'<{host.put(TREE, "[]")}>; rel="next"'
    assert "more than 3 pages" in str(yard.refusal("org/m"))
    yard.set(download_timeout_s=0.1)
    host.faults[TREE] = [("hold", 1)] * 4
    assert yard.refusal("org/m").code == "download_failed"


@pytest.mark.parametrize("body", ["<html>", "{}x", '{"a": 1}', '[{"type": "file"}]', "[1]"])
def test_an_answer_that_is_no_listing(yard, host, body):
    host.put(TREE, body)
    assert "HF_ENDPOINT" in str(yard.refusal("org/m"))


def test_cancelled_listings_leave_no_thread_behind(yard, host):
    async def run():
        # More than the default pool has threads.
        tasks = [
            asyncio.create_task(hub_listing.listing_of("org/m", "main", yard.settings)) for _ in range(40)
        ]
        while len(host.gets(TREE)) < 3:
            await asyncio.sleep(0.01)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        return all(task.cancelled() for task in tasks)

    host.put(TREE, "[]")
    host.faults[TREE] = [("hold", 1)] * 40
    assert asyncio.run(asyncio.wait_for(run(), 30))
    deadline = time.monotonic() + 30
    for thread in threading.enumerate():
        if thread.name.startswith("hub"):
            thread.join(deadline - time.monotonic())
            assert not thread.is_alive()


def test_built_in_entries_follow_their_repositories(yard, host, gguf):
    drafters = {"eagle3-gpt-oss-20b-Q8_0.gguf": b"d", "mtp-gemma-4-E4B-it-Q4_0.gguf": b"d"}
    projectors = {"mmproj-x-BF16.gguf": b"16", "mmproj-x-Q8_0.gguf": b"8"}
    host.put_repository("ggml-org/gpt-oss-20b-GGUF", {"gpt-oss-20b-MXFP4.gguf": gguf} | drafters)
    host.put_repository(
        "ggml-org/gemma-4-E4B-it-GGUF", {"gemma-4-E4B-it-Q4_0.gguf": gguf} | drafters | projectors
    )
    host.put_repository("unsloth/Qwen3.5-9B-GGUF", {"Qwen3.5-9B-Q4_K_M.gguf": gguf} | projectors)
    for name in ("gpt-oss-20b", "gemma-4-e4b", "qwen3.5-9b"):
        yard.install(name)
        assert Catalog(yard.settings).find(name).weights.read_bytes() == gguf
        assert "mmproj" not in yard.said("warning") or name == "gemma-4-e4b"
    assert [name for name in yard.files() if "mmproj" in name] == ["gemma-4-e4b.mmproj.gguf"]
    assert (yard.models / "gemma-4-e4b.mmproj.gguf").read_bytes() == b"8"


def test_the_gallery_check_finds_stale_entries(yard, host, monkeypatch, capsys):
    host.put_repository("org/m", {"m-Q8_0.gguf": DATA})
    listed = {"filename": "a.bin", "uri": "hf://org/m/m-Q8_0.gguf", "size": len(DATA), "sha256": sha256(DATA)}
    host.headers["/org/m/resolve/main/m-Q8_0.gguf"]["x-linked-etag"] = sha256(DATA)
    entries = [
        {"name": "sound", "size": "2.5KB", "convert": {"repository": "org/m", "quantize": "q8_0"}},
        {"name": "pinned", "files": [listed]},
        {"name": "removed", "size": "2.5KB", "convert": {"repository": "org/m", "quantize": "q4_0"}},
        {"name": "grown", "size": "1KB", "convert": {"repository": "org/m", "quantize": "q8_0"}},
        {"name": "changed", "files": [listed | {"sha256": sha256(b"old")}]},
    ]
    source = check_gallery.sources.GallerySource("llamayard", host.put("/index.yaml", entries))
    monkeypatch.setattr(check_gallery.sources, "BUILT_IN", source)
    assert not asyncio.run(check_gallery.check_all([], yard.settings))
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["ok"] * 2 + ["FAILED"] * 3
    assert not host.gets("/org/m/resolve/main/m-Q8_0.gguf")
