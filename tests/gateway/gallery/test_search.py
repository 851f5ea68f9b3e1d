import asyncio

from gateway.gallery.resolve import documents
from gateway.gallery.resolve.documents import Documents
from gateway.gallery.search import search


def look(yard, query="", limit=None):
    return asyncio.run(search(query, limit, Documents(yard.settings), yard.settings))


def names(found):
    return [entry["name"] for entry in found.entries]


def test_every_word_must_match_and_names_come_first(yard):
    yard.stock({"name": "a", "description": "A red Fox"}, {"name": "fox-2", "tags": ["red"]}, {"name": "fox"})
    assert names(look(yard, "FOX")) == ["fox", "fox-2", "a"]
    assert names(look(yard, "red fox")) == ["fox-2", "a"]
    assert (names(found := look(yard, "shop@", 1)), found.total) == (["a"], 3)


def test_each_entry_says_whether_it_runs_and_one_fault_hides_no_other(yard, host, entry):
    yard.stock(
        entry() | {"size": "1.5MB"},
        {"name": "python", "url": host.put("/vllm.yaml", {"config_file": "backend: vllm"})},
        {"name": "huge", "size": "900TB"},
        {"name": "lost", "url": f"{host.url}/gone.yaml"},
        {"name": "wrong", "files": "none"},
        entry("unsized"),
        "no entry",
    )
    yard.install("tiny")
    tiny, python, huge, lost, wrong, unsized = look(yard, "shop@").entries
    assert (tiny["runs_here"], tiny["installed"], tiny["size_bytes"]) == (True, True, 1_500_000)
    assert tiny["gallery"] == {"name": "shop", "url": f"{host.url}/index.yaml"} and "installed" not in huge
    for each, runs, reason in (
        (python, False, "'vllm'"),
        (huge, False, "memory"),
        (lost, None, "404"),
        (wrong, False, "files"),
        (unsized, None, "no size"),
    ):
        assert each["runs_here"] is runs and reason in each["reason"]


def test_a_second_search_asks_no_host(yard, host):
    definition = host.put("/base.yaml", {"config_file": "backend: llama"})
    yard.stock(*({"name": f"m{number}", "url": definition} for number in range(20)))
    assert look(yard) == look(yard)
    assert [path for _, path, _ in host.requests] == ["/index.yaml", "/base.yaml"]


def test_an_old_copy_is_renewed_or_else_used(yard, host, monkeypatch):
    monkeypatch.setattr(documents, "FRESH_S", 0)
    yard.stock({"name": "a"})
    look(yard)
    yard.stock({"name": "b"})
    assert names(look(yard, "shop@")) == ["b"]
    host.close()
    assert names(look(yard, "shop@")) == ["b"]


def test_a_damaged_copy_is_fetched_again(yard):
    yard.stock({"name": "a"})
    look(yard)
    for path in (yard.settings.state_path / "galleries").iterdir():
        path.write_text('{"version": 1}')
    assert names(look(yard, "shop@")) == ["a"]


def test_a_gallery_that_cannot_be_read_is_named_and_the_rest_are_listed(yard, host):
    yard.set(galleries=({"name": "lost", "url": f"{host.url}/gone.yaml"}, {"name": "blank"}))
    found = look(yard, "smollm2")
    assert names(found)[0] == "smollm2"
    assert ["'lost'" in str(found.failures[0]), "'blank'" in str(found.failures[1])] == [True, True]


def test_the_built_in_entries_are_well_formed(yard):
    entries = {entry["name"]: entry for entry in look(yard).entries}
    assert {
        "smollm2",
        "minilm",
        "minilm-rerank",
        "smolvlm",
        "whisper-tiny",
        "piper-ljspeech",
    } < entries.keys()
    for entry in entries.values():
        assert entry["size_bytes"]
        assert entry["runs_here"] or "memory" in entry["reason"]
        assert all(len(file["sha256"]) == 64 for file in entry.get("files", ()))


def test_a_silent_host_slows_only_the_first_search(yard, host, monkeypatch):
    monkeypatch.setattr("gateway.gallery.search.DEFINITIONS_WAIT_S", 0.2)
    host.faults["/base.yaml"] = [("hold", 1)] * 2
    yard.stock({"name": "a", "url": host.put("/base.yaml", {"config_file": "backend: llama"})})
    for _ in range(2):
        (found,) = look(yard, "shop@").entries
        assert found["runs_here"] is None and "base.yaml is slow" in found["reason"]
    assert len(host.gets("/base.yaml")) <= 1


def test_an_entry_without_its_weights_is_not_said_to_run(yard):
    yard.stock(
        {"name": "bare", "overrides": {"parameters": {"model": "Mine.gguf"}}},
        {"name": "old", "overrides": {"backend": "rwkv"}},
    )
    bare, old = look(yard, "shop@").entries
    assert bare["runs_here"] is None and "Mine.gguf" in bare["reason"]
    assert old["runs_here"] is False and "RWKV 4" in old["reason"]
    (yard.models / "Mine.gguf").write_bytes(b"GGUF")
    assert look(yard, "bare").entries[0]["runs_here"]
