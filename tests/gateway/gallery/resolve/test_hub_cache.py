import os
import random
from pathlib import Path

import pytest
from huggingface_hub import constants

from gateway.gallery.install.download import MIN_LINKED_BYTES
from tests.support.checkpoints import write_checkpoint
from tests.support.file_host import sha256

DATA = random.Random(0).randbytes(MIN_LINKED_BYTES)
FILE, COMMIT = "/org/m/resolve/main/m-Q8_0.gguf", "c" * 40


def cache(files, repository="org/m", links=True):
    """Lay the files out as huggingface_hub does, and return the snapshot's folder."""
    home = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    snapshot = home / "snapshots" / COMMIT
    for folder in (home / "blobs", home / "refs", snapshot):
        folder.mkdir(parents=True)
    (home / "refs/main").write_text(COMMIT)
    for name, data in files.items():
        # FileHost's ETag stands in for Git's hash of a small file.
        blob = home / "blobs" / sha256(data)[: 64 if name.endswith((".gguf", ".safetensors")) else 16]
        (snapshot / name).parent.mkdir(exist_ok=True)
        (blob if links else snapshot / name).write_bytes(data)
        if links:
            (snapshot / name).symlink_to(blob)
    return snapshot


def downloads(host):
    return [path for method, path, _ in host.requests if method == "GET" and "/resolve/" in path]


@pytest.fixture
def offline(monkeypatch, yard):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("reference", ["org/m", "hf://org/m/m-Q8_0.gguf"])
def test_a_cached_file_is_linked_and_outlives_the_model(yard, host, reference, links):
    host.put_repository("org/m", {"m-Q8_0.gguf": DATA})
    host.headers[FILE]["x-linked-etag"] = sha256(DATA)
    cached = cache({"m-Q8_0.gguf": DATA}, links=links) / "m-Q8_0.gguf"
    name = yard.install(reference)
    assert "1.0 MiB comes from the Hugging Face cache" in yard.said("checked")
    assert "to download" not in yard.said("checked") and not downloads(host)
    (weights,) = yard.models.glob("*.gguf")
    assert weights.samefile(cached) and not weights.is_symlink()
    yard.install(reference, force=True)
    assert len(yard.files()) == 2
    yard.delete(name)
    assert yard.files() == [] and cached.read_bytes() == DATA and cached.stat().st_nlink == 1


def test_a_cache_on_another_disk_is_copied(yard, host, monkeypatch):
    def refuse(*_):
        raise OSError(18, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    host.put_repository("org/m", {"m-Q8_0.gguf": DATA})
    cache({"m-Q8_0.gguf": DATA})
    yard.install("org/m")
    assert (yard.models / "m.gguf").read_bytes() == DATA and not downloads(host)


@pytest.mark.parametrize("reference", ["org/m", "hf://org/m/m-Q8_0.gguf"])
@pytest.mark.parametrize("fault", ["old", "damaged"])
def test_a_wrong_cached_file_is_downloaded_again_and_left_alone(yard, host, fault, reference):
    host.put_repository("org/m", {"m-Q8_0.gguf": DATA})
    host.headers[FILE]["x-linked-etag"] = sha256(DATA)
    cached = cache({"m-Q8_0.gguf": DATA[::-1] if fault == "old" else DATA}) / "m-Q8_0.gguf"
    cached.write_bytes(DATA[::-1])
    yard.install(reference)
    assert [path.read_bytes() for path in yard.models.glob("*.gguf")] == [DATA]
    assert cached.read_bytes() == DATA[::-1]


def test_a_link_left_by_a_failed_install_is_never_written_to(yard, host):
    host.put_repository("org/m", {"m-Q8_0.gguf": DATA, "mmproj.gguf": b"p"})
    cached = cache({"m-Q8_0.gguf": DATA}) / "m-Q8_0.gguf"
    host.faults["/org/m/resolve/main/mmproj.gguf"] = [404]
    yard.refusal("org/m")
    host.put_repository("org/m", {"m-Q8_0.gguf": DATA + b"more"})
    yard.install("org/m")
    assert (yard.models / "m.gguf").read_bytes() == DATA + b"more" and cached.read_bytes() == DATA


def test_offline_only_the_cache_is_read(yard, host, offline):
    cache({"m-Q8_0.gguf": DATA, "mmproj.gguf": b"p"})
    for reference in ("org/m", f"org/m@{COMMIT}", "hf://org/m/m-Q8_0.gguf"):
        name = yard.install(reference)
        assert (yard.models / "m.mmproj.gguf").exists() == ("gguf" not in reference)
        assert DATA in [path.read_bytes() for path in yard.models.glob("*.gguf")]
        yard.delete(name)
    for reference in ("org/other", "org/m@v2", "org/m:Q4_K_M", "hf://org/m/other.gguf"):
        message = str(yard.refusal(reference))
        assert "HF_HUB_OFFLINE is set" in message and "Hugging Face cache" in message
    assert not host.requests


def test_offline_without_a_cache_other_hosts_still_work(yard, other_host, gguf, offline):
    assert "does not hold org/m" in str(yard.refusal("org/m"))
    assert yard.install(other_host.put("/tiny.gguf", gguf)) == "tiny"


def test_the_cache_stands_in_for_a_hub_that_is_down(yard, host):
    host.faults["/api/models/org/m/tree/main"] = [503] * 8
    assert "HTTP 503" in str(yard.refusal("org/m"))
    cache({"m-Q8_0.gguf": DATA})
    yard.install("org/m")
    assert "HTTP 503, so only the Hugging Face cache's files" in yard.said("warning")


@pytest.mark.slow
@pytest.mark.parametrize("is_offline", [True, False])
def test_a_cached_checkpoint_is_converted(yard, host, tmp_path, monkeypatch, is_offline):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    files = {path.name: path.read_bytes() for path in write_checkpoint(tmp_path / "m", "llama3").iterdir()}
    host.put_repository("org/m", files)
    snapshot = cache(files)
    yard.install("org/m")
    assert yard.files() == ["m.gguf", "m.yaml"] and not downloads(host)
    assert {path.name: path.read_bytes() for path in snapshot.iterdir()} == files
