import asyncio
import io
import os
import random
import tarfile
import zipfile

import pytest

from gateway.gallery import folder
from gateway.gallery.install.chunks import WRITE_BYTES, batched
from tests.support.file_host import sha256

DATA = random.Random(0).randbytes(1024**2)
HALF = len(DATA) // 2


def files_only(*files):
    return {"name": "things", "files": list(files)}


def test_small_chunks_are_written_together_and_none_waits_for_a_silent_host():
    async def chunks():
        for _ in range(2 * WRITE_BYTES // 16384):
            yield bytes(16384)
        yield b"tail"
        await asyncio.Event().wait()

    async def run():
        batches = batched(chunks())
        found = [len(await asyncio.wait_for(anext(batches), 10)) for _ in range(3)]
        await batches.aclose()
        return found, len(asyncio.all_tasks())

    assert asyncio.run(run()) == ([WRITE_BYTES, WRITE_BYTES, 4], 1)


def test_a_cut_connection_is_resumed(yard, host):
    host.faults["/a.bin"] = [("cut", HALF), 503, ("cut", 1000)]
    yard.install(files_only(host.listed("a.bin", DATA)))
    asked = [headers["range"] for headers in host.gets("/a.bin")]
    assert asked == [None, f"bytes={HALF}-", f"bytes={HALF}-", f"bytes={HALF + 1000}-"]
    assert (yard.models / "a.bin").read_bytes() == DATA
    assert yard.files() == ["a.bin"]


def test_a_file_that_changes_between_tries_is_not_joined_to_the_old_one(yard, host):
    request = files_only(host.listed("a.bin", DATA) | {"sha256": ""})
    host.faults["/a.bin"] = [("cut", HALF), 404]
    yard.refusal(request)
    host.put("/a.bin", DATA[::-1])
    yard.install(request)
    assert (yard.models / "a.bin").read_bytes() == DATA[::-1]


def test_a_damaged_partial_file_is_fetched_again(yard, host):
    request = files_only(host.listed("a.bin", DATA))
    host.faults["/a.bin"] = [("cut", HALF), 404]
    yard.refusal(request)
    (yard.models / ".a.bin.partial").write_bytes(bytes(HALF))
    yard.install(request)
    assert (yard.models / "a.bin").read_bytes() == DATA


@pytest.mark.parametrize(("status", "tries"), [(503, 4), (429, 4), (404, 1), (403, 1)])
def test_retries_are_bounded(yard, host, status, tries):
    host.faults["/a.bin"] = [status] * 50
    assert f"HTTP {status}" in str(yard.refusal(files_only(host.listed("a.bin", DATA))))
    assert len(host.gets("/a.bin")) == tries
    assert yard.files() == []


def test_a_silent_host_meets_the_deadline(yard, host):
    yard.set(download_timeout_s=0.1)
    host.faults["/a.bin"] = [("hold", 0)] * 10
    assert "stopped answering" in str(yard.refusal(files_only(host.listed("a.bin", DATA))))


def test_a_stale_checksum_names_both_digests_and_leaves_nothing(yard, host, entry):
    stale = entry(data=b"old")
    host.put("/tiny.gguf", b"new")
    yard.stock(stale)
    for _ in range(2):
        message = str(yard.refusal("tiny"))
        assert sha256(b"old") in message and sha256(b"new") in message and "stale" in message
        assert yard.files() == []
    assert len(host.gets("/tiny.gguf")) == 2
    yard.stock(entry(data=b"new"))
    yard.install("tiny")
    assert yard.files() == ["tiny.gguf", "tiny.yaml"]


def test_no_file_lands_until_all_have_come(yard, host, entry):
    request = entry()
    request["files"].append(host.listed("b.bin", DATA))
    host.faults["/b.bin"] = [404]
    yard.refusal(request)
    assert all(name.startswith(".") for name in yard.files())
    yard.install(request)
    assert yard.files() == ["b.bin", "tiny.gguf", "tiny.yaml"]
    assert len(host.gets("/tiny.gguf")) == 1


def test_too_little_room_is_found_before_the_download(yard, host, entry, monkeypatch):
    monkeypatch.setattr(folder, "free_bytes", lambda path: 1000)
    error = yard.refusal(entry(data=DATA))
    assert error.code == "disk_full" and "1.0 MiB is needed" in str(error)
    assert not host.gets("/tiny.gguf")


@pytest.mark.parametrize(
    ("content", "hashed", "fetched"), [(DATA, 1, 0), (b"x", 0, 0), (b"x", 1, 1)], ids=range(3)
)
def test_a_file_that_is_there_stays_unless_its_hash_is_wrong(yard, host, content, hashed, fetched):
    (yard.models / "a.bin").write_bytes(content)
    yard.install(files_only(host.listed("a.bin", DATA) | ({} if hashed else {"sha256": ""})))
    assert len(host.gets("/a.bin")) == fetched
    assert (yard.models / "a.bin").read_bytes() == (DATA if fetched else content)


def test_an_installed_file_that_was_damaged_is_mended(yard, host):
    request = files_only(host.listed("a.bin", DATA) | {"sha256": ""})
    yard.install(request)
    os.truncate(yard.models / "a.bin", HALF)
    yard.install(request)
    assert (yard.models / "a.bin").read_bytes() == DATA


def tarred(members, link=None):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
        if link:
            info = tarfile.TarInfo("link")
            info.type, info.linkname = tarfile.SYMTYPE, link
            tar.addfile(info)
    return buffer.getvalue()


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


@pytest.mark.parametrize(("name", "pack"), [("v.tar.gz", tarred), ("v.zip", zipped)])
def test_an_archive_is_unpacked_beside_itself_without_configs_or_code(yard, host, name, pack):
    members = {"v.onnx": DATA, "data/v.json": b"{}", "other.yaml": b"name: x", "run.sh": b"true"}
    request = files_only(host.listed(f"voices/{name}", pack(members)))
    yard.install(request)
    expected = sorted(f"voices/{each}" for each in ("data/v.json", "v.onnx", name))
    assert yard.files() == expected
    (yard.models / "voices/v.onnx").unlink()
    yard.install(request)
    assert yard.files() == expected and len(host.gets(f"/voices/{name}")) == 1
    yard.delete("things")
    assert yard.files() == []


def test_an_archive_leaves_no_link(yard, host, tmp_path):
    yard.install(files_only(host.listed("v.tgz", tarred({"a.bin": b"a"}, link=str(tmp_path)))))
    assert not (yard.models / "link").is_symlink() and (yard.models / "a.bin").exists()


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (lambda: zipped({"../out.bin": b"x"}), "does not stay inside"),
        (lambda: zipped({"zeros.bin": bytes(70 * 1024**2)}), "unpacks to more than"),
        (lambda: b"not an archive", "damaged"),
    ],
)
def test_a_bad_archive_is_refused_whole(yard, host, make, fault):
    assert fault in str(yard.refusal(files_only(host.listed("v.zip", make()))))
    assert yard.files() == []


def test_the_operators_downloads_use_the_proxy(yard, host, monkeypatch):
    monkeypatch.setenv("http_proxy", host.url)
    monkeypatch.setenv("no_proxy", "")
    host.put(url := "http://files.invalid/a.bin", DATA)
    yard.install(files_only({"filename": "a.bin", "uri": url}))
    assert (yard.models / "a.bin").read_bytes() == DATA
