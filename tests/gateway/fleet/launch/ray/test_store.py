import hashlib
from pathlib import Path

import pytest

from backends.protocol import worker_pb2 as pb
from gateway.fleet.launch.ray.store import Store, move_paths


def deliver(store, content, sent=None):
    """Returns the digest, and whether the bytes were wanted."""
    digest = hashlib.sha256(content).hexdigest()
    if incoming := store.open(digest, len(content)):
        incoming.write(sent or content)
        incoming.finish()
    return digest, bool(incoming)


def test_a_file_is_fetched_once_and_again_if_it_was_touched(tmp_path):
    digest, wanted = deliver(Store(tmp_path), b"weights")
    assert wanted
    assert deliver(Store(tmp_path), b"weights") == (digest, False)
    next(tmp_path.rglob(digest)).write_bytes(b"damaged")
    assert deliver(Store(tmp_path), b"weights") == (digest, True)


def test_wrong_bytes_are_refused_and_nothing_is_kept(tmp_path):
    with pytest.raises(ValueError, match="SHA-256"):
        deliver(Store(tmp_path), b"weights", sent=b"garbled")
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]
    assert deliver(Store(tmp_path), b"weights")[1]


def test_copies_keep_their_names_and_neighbours(tmp_path):
    store, names = Store(tmp_path), ["/models/a-00001-of-00002.gguf", "/models/a-00002-of-00002.gguf"]
    moved = store.arrange({name: deliver(store, name.encode())[0] for name in names})
    spec = pb.ModelSpec(name="a", weights=names[0], options={"vae": names[1]})
    spec.llama.adapters.add(path=names[1])

    move_paths(spec, moved)

    second = Path(spec.weights).with_name(Path(names[1]).name)
    assert (Path(spec.weights).read_text(), second.read_text()) == tuple(names)
    assert (spec.name, spec.options["vae"], spec.llama.adapters[0].path) == ("a", str(second), str(second))
