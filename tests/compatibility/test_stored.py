"""What a release stored still opens."""

import json
import shutil
from contextlib import closing
from importlib import metadata
from pathlib import Path

import pytest

from gateway.fleet.fallback.store import Fallbacks
from gateway.fleet.launch.ray.store import Store
from gateway.keys.keyring import Keyring
from gateway.keys.store import KeyStore
from gateway.keys.usage import read_usage
from gateway.settings import Settings
from tests.compatibility import stored
from tests.compatibility.stored import KEPT_BYTES, LONG_TEXT, NODE_FILE, remote
from tests.support.file_host import FileHost, sha256
from tests.support.server import llamayard


@pytest.fixture
def host():
    with closing(FileHost()) as started:
        yield started


@pytest.fixture(params=stored.RELEASES, ids=lambda release: release.name)
def server(request, serve, host):
    """A server that has not started yet, in the folders that the release left."""
    server = serve(start=False)
    server.written = stored.unpack(request.param, server, host)
    return server


def started(server):
    """With the key that the release was used with, since a named key in its state closes the server."""
    server.env["API_KEY"] = stored.KEY
    server.start().http.headers["authorization"] = f"Bearer {stored.KEY}"
    return server


def run(server, *arguments):
    done = llamayard(*arguments, cwd=server.folder, env=server.env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def states(folder, save):
    """The state folder that today's code writes with `save`, and a copy of each release's from then on."""
    save(folder / "today")
    later = [release for release in stored.RELEASES if release.name != "e914d02"]
    copies = [shutil.copytree(each / "stored/state", folder / each.name, symlinks=True) for each in later]
    return [folder / "today", *copies]


def visible_files(server):
    return {path.name for path in server.models.glob("[!.]*")}


def test_a_crash_report_is_listed_and_shown(server):
    (path,) = server.state.glob("crashes/*.json")
    report = json.loads(path.read_text())
    assert f"{report['id']}  tiny: SIGSEGV" in run(server, "crashes")
    shown = run(server, "crashes", report["id"])
    for field in ("cause", "remedy", "stack", "native_stack"):
        assert report[field] and report[field].strip() in shown
    (served,) = started(server).get("/admin/crashes")
    assert served.items() >= report.items()


def test_rm_removes_what_the_record_lists(server):
    run(server, "rm", "tiny")
    assert visible_files(server) == {"words.yaml", "words.txt"}
    assert len(list(server.models.glob(".llamayard/*/*.json"))) == 2


def test_a_preload_does_not_install_again(server, host):
    server.env["PRELOAD_MODELS"] = json.dumps([stored.PRELOAD])
    assert started(server).get("/admin/preload")["failures"] == []
    assert host.requests == []
    assert {model["id"] for model in server.get("/v1/models")["data"]} == {"tiny", "words"}


def test_pull_knows_the_files_and_the_config_for_its_own(server, host):
    run(server, "pull", "shop@tiny")
    assert not host.gets(remote("tiny.gguf")) and not host.gets(remote("licence.txt"))
    # A config that the user had edited would have been kept, with the preload's override.
    assert "top_k" not in (server.models / "tiny.yaml").read_text()


def test_a_model_that_a_client_installed_keeps_the_url_policy_of_a_client(server, host):
    (server.models / "words.txt").unlink()
    with closing(FileHost()) as private_host:
        host.redirects[remote("words.txt")] = private_host.put("/words.txt", "apple\n")
        failures = started(server).get("/admin/preload")["failures"]
        assert [(failure["entry"], failure["code"]) for failure in failures] == [("words", "forbidden")]
        assert private_host.requests == []


@pytest.mark.parametrize("name", ["hashed", "unhashed"])
def test_a_download_resumes(server, host, name):
    run(server, "pull", f"shop@{name}")
    (headers,) = host.gets(remote(f"{name}.txt"))
    assert (headers["range"], headers["if-range"]) == (f"bytes={KEPT_BYTES}-", f'"{sha256(LONG_TEXT)[:16]}"')
    assert (server.models / f"{name}.txt").read_bytes() == LONG_TEXT
    assert not list(server.models.glob(f".{name}.*"))


def test_a_gallery_copy_serves_while_its_host_is_down(server, host):
    host.faults[remote("index.yaml")] = [503] * 20
    found = {entry["name"]: entry for entry in json.loads(run(server, "search", "shop@", "--json"))}
    assert found.keys() == {"tiny", "words", "hashed", "unhashed"}
    assert found["tiny"]["description"] == "A tiny model with random weights"
    run(server, "pull", "shop@hashed")
    assert "hashed.txt" in visible_files(server)


def test_a_saved_prompt_is_reused_while_llama_cpp_is_the_same(server):
    started(server)
    reply = server.http.post("/v1/completions", json=stored.COMPLETION).raise_for_status().json()
    receipt, usage = reply["llamayard"], reply["usage"]
    # Another llama.cpp may lay out its state differently, so there the file must be a miss.
    is_same = server.written["llama_cpp_python"] == metadata.version("llama-cpp-python")
    expected = ("disk", usage["prompt_tokens"] - 1) if is_same else ("none", 0)
    assert (receipt["cache"]["source"], receipt["cached_tokens"]) == expected
    assert reply["choices"][0]["text"] == server.written["completion"]


def test_a_cluster_node_does_not_fetch_its_weights_again(server):
    (link,) = server.state.glob("weights-v1/*/node.bin")
    store, digest = Store(server.state), sha256(NODE_FILE)
    assert store.open(digest, len(NODE_FILE)) is None
    assert Path(store.arrange({"/models/node.bin": digest})["/models/node.bin"]) == link
    assert link.read_bytes() == NODE_FILE


def test_a_saved_chat_keeps_its_checkpoints(tmp_path):
    for state in states(tmp_path, stored.save_chat):
        disk = stored.chat_disk(state)
        (entry,) = disk.entries()
        assert (entry.scope, list(entry.tokens), entry.question_end) == ("a-scope", list(range(40)), 30)
        saved = disk.read(entry, entry.path)
        assert saved.state.tobytes() == b"the end"
        checkpoints = [(each.length, each.state.tobytes(), each.is_lasting) for each in saved.checkpoints]
        assert checkpoints == [(10, b"first", True), (32, b"last", False)]


def test_a_path_that_a_crash_switched_off_stays_off(tmp_path):
    for state in states(tmp_path, stored.save_fallback):
        assert stored.FALLBACK in Fallbacks(state).read()


def test_a_named_key_and_its_usage_are_still_there(tmp_path):
    for state in states(tmp_path, stored.save_key):
        caller = Keyring(Settings(), KeyStore(state)).identify([stored.NAMED_SECRET.encode()])
        assert (caller.name, caller.limits) == ("named", stored.NAMED_LIMITS)
        assert {"key": "named", "model": "tiny", **stored.NAMED_USAGE} in read_usage(state, 0)
