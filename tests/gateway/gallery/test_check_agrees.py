"""`llamayard check` and `llamayard pull` must give the same answer for a gallery entry."""

import pytest
import yaml

from gateway.catalog.check import check_paths
from tests.support.file_host import sha256


@pytest.fixture
def check(yard, host, tmp_path):
    """Put an entry and its definitions in a local gallery, and return the report on its index."""

    def run(entry, **definitions):
        for name, document in {"index": [entry], **definitions}.items():
            text = yaml.safe_dump(document).replace("URI", host.put("/a", b"a"))
            (tmp_path / f"{name}.yaml").write_text(text)
        yard.set(galleries=({"name": "local", "url": f"file://{tmp_path}/index.yaml"},))
        (report,) = check_paths([tmp_path / "index.yaml"], yard.settings, yard.models)
        return report

    return run


def entry_with(filename="a.bin", **keys):
    return {"name": "m", "files": [{"filename": filename, "uri": "URI"}], **keys}


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (entry_with("a.py"), "may not be downloaded"),
        (entry_with("sub/a.YAML"), "may not be downloaded"),
        (entry_with(".hidden"), "may not be downloaded"),
        (entry_with("sub/../a.bin"), "does not stay inside"),
        (entry_with(overrides={"download_files": [{"filename": "a.sh", "uri": "URI"}]}), "may not be down"),
        (entry_with(prompt_templates=[{"name": "../out", "content": "x"}]), "does not stay inside"),
        (entry_with(name=".m"), "cannot be a model's name"),
        (entry_with(convert="owner/repo"), "convert: expected keys and values"),
        (entry_with(config_file="words"), "config_file: expected keys and values"),
        (entry_with(url="loop.yaml"), "without end"),
    ],
)
def test_both_refuse(yard, check, entry, words):
    assert words in check(entry, loop={"url": "loop.yaml"}).errors[0]
    assert words in str(yard.refusal(entry["name"]))


@pytest.mark.parametrize(
    "entry",
    [
        entry_with(last_checked="yesterday"),
        entry_with(files=[{"filename": "a.bin", "uri": "URI", "sha256": f"sha256:{sha256(b'a')}"}]),
    ],
)
def test_both_accept_without_a_warning(yard, check, entry):
    report = check(entry)
    yard.install("m")
    assert (report.errors, report.warnings, yard.said("warning")) == ([], [], "")


def test_both_merge_the_same_config(yard, check):
    entry = entry_with(url="base.yaml", config_file="threads: unused", overrides={"Context-Size": 512})
    report = check(entry, base={"config_file": "context_size: many", "overrides": {"mmap": False}})
    yard.install("m")
    assert yard.config("m") == {"name": "m", "context_size": 512, "mmap": False}
    statuses = {each.key: each.status for each in report.models[0].keys}
    assert report.errors == []
    assert statuses["context_size"] == statuses["mmap"] == "honoured" and "threads" not in statuses
    assert statuses["config_file"] == "ignored" and "config_file is ignored" in yard.said("warning")
