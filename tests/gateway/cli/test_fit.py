"""`llamayard check --fit`, and the keys that steer the fit."""

import json

import pytest
from click.testing import CliRunner

from backends.llama.fit import MARGIN_BYTES
from gateway.catalog import Catalog
from gateway.cli.check import check
from gateway.settings import Settings
from tests.support.miniatures import write_miniature
from tests.support.server import llamayard


@pytest.fixture
def folder(tmp_path):
    write_miniature(tmp_path / "w.gguf", "experts")
    return tmp_path


def configured(folder, keys):
    (folder / "m.yaml").write_text(f"{{parameters: {{model: w.gguf}}, {keys}}}")
    return Catalog(Settings(models_path=folder)).find("m")


def test_a_named_card_gets_a_dry_run_on_any_build(folder):
    configured(folder, "name: m")
    done = llamayard(
        "check", "--models-path", str(folder), "--fit", "m", "--gpu", "545MiB", "--json", cwd=folder
    )
    plan = json.loads(done.stdout)
    card, cpu = plan["devices"]
    room = (545 << 20) - MARGIN_BYTES
    assert (card["name"], card["layers"], cpu["layers"], plan["n_cpu_moe"]) == ("GPU0", 5, 0, 4)
    assert 0.9 * room < card["bytes"] <= room
    assert 8192 < plan["context_size"] < 32768
    assert [each["key"] for each in plan["given_up"]] == ["kv_pool", "context_size", "n_cpu_moe"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [("--gpu 8GiB", "needs --fit"), ("--fit m --gpu big", "expected a size"), ("--fit m x.yaml", "no PATH")],
)
def test_wrong_arguments_are_refused(arguments, complaint):
    result = CliRunner().invoke(check, arguments.split())
    assert (result.exit_code, complaint in result.output) == (2, True)


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        ("n_cpu_moe: 0", 0),
        ("options: ['n_cpu_moe:3']", 3),
        ("options: ['--n-cpu-moe:3']", 3),
        ("options: ['-ncmoe:3'], n_cpu_moe: 2", 2),
        ("options: [cpu_moe]", 9999),
        ("options: ['--cpu-moe']", 9999),
        ("options: ['cpu_moe:false']", None),
    ],
)
def test_the_spellings_of_n_cpu_moe(folder, keys, count):
    llama = configured(folder, keys).spec.llama
    assert (llama.n_cpu_moe if llama.HasField("n_cpu_moe") else None) == count


def test_a_split_by_rows_is_reported_as_ignored(folder):
    model = configured(folder, "options: ['split_mode:row']")
    assert "split_mode" not in model.spec.options
    assert "cannot split rows" in model.warnings[0]
