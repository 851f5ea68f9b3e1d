"""Has the installed code write each stored format, and unpacks what a release wrote for a test.

Git keeps no modification times, and the mock host has another port each time. So `written.json` holds the
times, and a digest of one of the host's URLs is stored as a placeholder. The weights are made again from
their seed.
"""

import asyncio
import json
import os
import shutil
import signal
import socket
import sys
from contextlib import closing
from importlib import metadata
from pathlib import Path
from unittest.mock import patch

import numpy as np

import gateway
from backends.llama.cache.checkpoints import Checkpoint
from backends.llama.cache.disk import Disk, Entry, Mark, Saved
from backends.llama.tokens import pack
from gateway.fleet.fallback.store import Fallback, Fallbacks
from gateway.fleet.launch.ray.store import Store
from gateway.keys.caller import Limits
from gateway.keys.store import KeyStore
from gateway.keys.usage import UsageLog
from tests.support.file_host import FileHost, sha256
from tests.support.server import Server, wait_for
from tests.support.tiny_models import write_tiny_model

RELEASES = sorted(path for path in Path(__file__).with_name("releases").glob("*") if path.is_dir())
KEY = "a-key"
COMPLETION = {"model": "tiny", "prompt": " apple" * 40, "max_tokens": 4, "temperature": 0}
PRELOAD = {"id": "shop@tiny", "overrides": {"parameters": {"top_k": 7}}}
LONG_TEXT = b"".join(b"line %d\n" % number for number in range(200))
KEPT_BYTES = 500
NODE_FILE = b"stands in for weights"
# These belong to no model and no build, so a server leaves them alone.
CHAT_IDENTITY = b"with checkpoints"
FALLBACK = Fallback("repack", "another-build", "a-node", "tiny", "SIGILL", "crash-1")
NAMED_SECRET, NAMED_LIMITS = "a-named-key", Limits(("tiny*",), 1000, 2)
NAMED_USAGE = {"requests": 1, "prompt_tokens": 40, "cached_tokens": 30, "completion_tokens": 2}


def remote(filename):
    """The path of a file on the host. Entries name it as `github:`, which keeps the port out of them."""
    return f"/shop/files/main/{filename}"


def stock(host, weights):
    """Serve the gallery `shop`, and return the settings that name it."""

    def listed(filename, data, has_hash=True):
        host.put(remote(filename), data)
        item = {"filename": filename, "uri": f"github:shop/files/{filename}"}
        return item | {"sha256": sha256(data)} if has_hash else item

    sizes = {"context_size": 256, "kv_pool": 256, "gpu_layers": 0, "flash_attention": False}
    tiny = {
        "name": "tiny",
        "description": "A tiny model with random weights",
        "overrides": {"parameters": {"model": "tiny.gguf"}, "template": {"completion": "plain"}, **sizes},
        # No config names the licence, so only the record knows of it.
        "files": [listed("tiny.gguf", weights), listed("licence.txt", b"Free\n", has_hash=False)],
        "prompt_templates": [{"name": "plain", "content": "{{.Input}}"}],
    }
    host.put(remote("words.txt"), "apple\n")
    entries = [
        tiny,
        {"name": "words", "overrides": {"backend": "scripted"}},
        {"name": "hashed", "files": [listed("hashed.txt", LONG_TEXT)]},
        {"name": "unhashed", "files": [listed("unhashed.txt", LONG_TEXT, has_hash=False)]},
    ]
    galleries = [{"name": "shop", "url": host.put(remote("index.yaml"), entries)}]
    return {"GALLERIES": json.dumps(galleries), "GITHUB_MIRROR": host.url}


def write(target, scratch):
    weights = write_tiny_model(scratch / "tiny.gguf").read_bytes()
    with closing(FileHost()) as host:
        settings = stock(host, weights)
        server = Server(scratch / "server", API_KEY=KEY, PRELOAD_MODELS=json.dumps([PRELOAD]), **settings)
        try:
            server.start().http.headers["authorization"] = f"Bearer {KEY}"
            _install(server, host)
            text = _complete_and_crash(server)
        finally:
            server.stop()
        _copy_to_node(server.state)
        save_chat(server.state)
        save_fallback(server.state)
        save_key(server.state)
        times = _pack(server.folder, target, _placeholders(host) | _neutral_names(server.folder))
    written = {"llama_cpp_python": metadata.version("llama-cpp-python"), "completion": text}
    written |= {"weights_sha256": sha256(weights), "modified_ns": times}
    (target / "written.json").write_text(json.dumps(written, indent=1) + "\n")


def unpack(release, server, host):
    """Fill the server's folders, stock the host, and return what `written.json` says."""
    source = release / "stored"
    written = json.loads((source / "written.json").read_text())
    weights = write_tiny_model(server.models / "tiny.gguf").read_bytes()
    assert sha256(weights) == written["weights_sha256"], "write_tiny_model no longer writes the same bytes"
    server.env |= stock(host, weights)
    digests = {placeholder: digest for digest, placeholder in _placeholders(host).items()}
    for name, modified_ns in written["modified_ns"].items():
        path = server.folder / _replaced(name.encode(), digests).decode()
        if not path.exists():
            _copy(source / name, path, digests)
        os.utime(path, ns=(modified_ns, modified_ns), follow_symlinks=False)
    return written


def chat_disk(state):
    return Disk(state / "prompt-cache", CHAT_IDENTITY, 1 << 30)


def save_chat(state):
    """Version 2 of the prompt cache. Short texts stand in for llama.cpp's states."""
    whole, first, last = (np.frombuffer(text, np.uint8) for text in (b"the end", b"first", b"last"))
    saved = Saved(whole, (Checkpoint(10, first, True), Checkpoint(32, last, False)))
    marks = tuple(Mark(each.length, len(each.state), each.is_lasting) for each in saved.checkpoints)
    entry = Entry("a-scope", pack(range(40)), 40, len(whole), question_end=30, marks=marks)
    chat_disk(state).write(entry, saved, lambda: None)


def save_fallback(state):
    Fallbacks(state).add([FALLBACK])


def save_key(state):
    with patch("gateway.keys.store.new_secret", return_value=NAMED_SECRET):
        KeyStore(state).add("named", False, NAMED_LIMITS)

    async def save_usage():
        (usage := UsageLog(state)).add("named", "tiny", NAMED_USAGE)
        await usage.save()

    asyncio.run(save_usage())


def _install(server, host):
    """Install a model as a client of the API, and leave two downloads unfinished."""
    words = {"filename": "words.txt", "uri": "github:shop/files/words.txt"}
    job = _apply(server, "words", overrides={"download_files": [words]})
    wait_for(lambda: server.get(job)["processed"])
    assert not server.get(job)["error"], server.get(job)
    for name in ("hashed", "unhashed"):
        host.faults[remote(f"{name}.txt")] = [("hold", KEPT_BYTES)]
        job, partial = _apply(server, name), server.models / f".{name}.txt.partial"
        wait_for(lambda partial=partial: partial.exists() and partial.stat().st_size == KEPT_BYTES)
        server.http.delete(job).raise_for_status()


def _apply(server, name, **fields):
    started = server.http.post("/models/apply", json={"id": f"shop@{name}", **fields}).raise_for_status()
    return f"/models/jobs/{started.json()['uuid']}"


def _complete_and_crash(server):
    reply = server.http.post("/v1/completions", json=COMPLETION).raise_for_status().json()
    wait_for(lambda: list(server.state.glob("prompt-cache/*.kv")))
    os.kill(server.workers("tiny")[0]["pid"], signal.SIGSEGV)
    wait_for(lambda: list(server.state.glob("crashes/*.json")))
    return reply["choices"][0]["text"]


def _copy_to_node(state):
    store = Store(state)
    arrival = store.open(sha256(NODE_FILE), len(NODE_FILE))
    arrival.write(NODE_FILE)
    arrival.finish()
    store.arrange({"/models/node.bin": sha256(NODE_FILE)})


def _placeholders(host):
    digests = {Path(path).name: sha256((host.url + path).encode()) for path in host.files}
    whole = {digest: f"URL_SHA256({name})" for name, digest in digests.items()}
    return whole | {digest[:32]: f"URL_SHA256_32({name})" for name, digest in digests.items()}


def _neutral_names(folder):
    """For what a crash report says of the machine. A path comes before any that it lies in."""
    return {
        str(folder): "/srv/llamayard",
        sys.prefix: "/opt/llamayard/.venv",
        str(Path(gateway.__file__).parents[1]): "/opt/llamayard",
        sys.base_prefix: "/usr",
        json.dumps(socket.gethostname()): '"localhost"',
    }


def _pack(folder, target, replacements):
    times = {}
    for path in sorted([*folder.glob("models/**/*"), *folder.glob("state/**/*")]):
        if path.is_file():
            name = _replaced(str(path.relative_to(folder)).encode(), replacements).decode()
            times[name] = path.lstat().st_mtime_ns
            if path.suffix != ".gguf":
                _copy(path, target / name, replacements)
    return times


def _copy(source, target, replacements):
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.suffix in (".json", ".resume"):
        target.write_bytes(_replaced(source.read_bytes(), replacements))
    else:
        shutil.copyfile(source, target, follow_symlinks=False)


def _replaced(data, replacements):
    for old, new in replacements.items():
        data = data.replace(old.encode(), new.encode())
    return data
