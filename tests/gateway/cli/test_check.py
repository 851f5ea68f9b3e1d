import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from gateway.catalog.check import check_paths
from gateway.cli import main
from gateway.settings import Settings
from tests.support.headers import write_header
from tests.support.server import llamayard

CONFIG = "name: m\nnbatch: 8\nthreads: %s\nparameters:\n  model: absent.gguf\n"
DEFINITION = """\
name: base
config_file: |
  backend: llama
  template: {chat: plain}
  threads: %s
prompt_templates:
- {name: plain, content: "{{.Input}}"}
"""
INDEX = """\
- &first
  name: sound
  url: github:me/gallery/base.yaml@main
  overrides: {parameters: {model: a.gguf}}
  last_seen: yesterday
- !!merge <<: *first
  name: foreign
  overrides: {backend: vllm}
- !!merge <<: *first
  name: escaping
  files: [{filename: ../x, uri: "https://models.example/x"}]
"""


def report_on(path, content=None):
    if content is not None:
        path.write_text(content)
    (report,) = check_paths([path], Settings(threads=1))
    return report


def test_json_has_a_verdict_for_each_key_and_missing_weights_only_warn(tmp_path):
    (tmp_path / "m.yaml").write_text(CONFIG % 1)
    result = llamayard("check", "--json", "m.yaml", cwd=tmp_path)
    (report,) = json.loads(result.stdout)
    assert (result.returncode, report["path"], report["ok"], report["errors"]) == (0, "m.yaml", True, [])
    assert list(report) == ["path", "ok", "status", "errors", "warnings", "models"]
    assert "parameters.batch" in report["warnings"][0]
    assert "absent.gguf is missing" in report["warnings"][1]
    assert [(key["line"], key["key"], key["status"]) for key in report["models"][0]["keys"]] == [
        (1, "name", "honoured"),
        (2, "nbatch", "ignored"),
        (3, "threads", "honoured"),
        (5, "parameters.model", "honoured"),
    ]


def test_with_no_path_the_models_folder_is_checked_and_a_fault_fails(tmp_path):
    (models := tmp_path / "models").mkdir()
    (models / "m.yaml").write_text(CONFIG % "many")
    (models / "page.gguf").write_text("<html>")
    result = llamayard("check", cwd=tmp_path)
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.returncode == 1
    assert "3 threads wrong: expected a whole number, not 'many'" in lines
    assert result.stdout.count("did you mean parameters.batch") == 1
    assert "page.gguf is an HTML page" in result.stdout


@pytest.mark.parametrize(("flag", "warnings"), [("--keys", 1), ("--no-keys", 2)])
def test_an_ignored_key_is_told_once_and_other_warnings_always(tmp_path, flag, warnings):
    (tmp_path / "m.yaml").write_text(CONFIG % 1)
    output = llamayard("check", flag, "m.yaml", cwd=tmp_path).stdout
    assert output.count("did you mean parameters.batch") == output.count("absent.gguf is missing") == 1
    assert output.count("warning:") == warnings


def test_weights_that_are_there_but_cannot_load_are_an_error(tmp_path):
    (tmp_path / "absent.gguf").write_bytes(b"GGUF\x03")
    assert "cut off" in report_on(tmp_path / "m.yaml", CONFIG % 1).errors[0]


def test_a_name_that_two_files_claim_warns(tmp_path):
    for name in ("a.yaml", "b.yaml"):
        (tmp_path / name).write_text(CONFIG % 1)
    assert "replaces the model 'm' of a.yaml" in check_paths([tmp_path], Settings())[1].warnings[-1]


def test_a_missing_path_is_an_error_and_an_empty_folder_a_warning(tmp_path):
    assert "cannot read the file" in report_on(tmp_path / "gone.yaml").errors[0]
    assert "holds no config" in report_on(tmp_path).warnings[0]
    assert "choose another with MODELS_PATH" in run_check("--models-path", tmp_path / "gone").output


def run_check(*arguments):
    return CliRunner().invoke(main, ["check", *map(str, arguments)])


def test_what_was_not_read_is_not_called_ok(tmp_path):
    result = run_check(tmp_path)
    lines = result.output.splitlines()
    assert (result.exit_code, lines[0], lines[-1]) == (0, f"{tmp_path}: unchecked", "Nothing was checked.")
    for name, content in {"a.yaml": "[]", "b.bin": "data", "c.yaml": "- id: shop@m"}.items():
        assert report_on(tmp_path / name, content).status == "unchecked"
    (index := tmp_path / "index.yaml").write_text(
        "- {name: far, url: 'github:me/g/gone.yaml'}\n- {name: near, overrides: {threads: 1}}"
    )
    result = run_check("--json", index)
    (report,) = json.loads(result.output)
    assert (result.exit_code, report["ok"], report["status"]) == (0, False, "unchecked")
    assert [(model["ok"], model["status"]) for model in report["models"]] == [
        (False, "unchecked"),
        (True, "ok"),
    ]


def test_a_video_model_is_wrong(tmp_path):
    entry = "config_file: '{backend: stablediffusion-ggml, known_usecases: [%s]}'"
    assert "a video model" in report_on(tmp_path / "a.yaml", entry % "FLAG_VIDEO").errors[0]
    assert report_on(tmp_path / "a.yaml", entry % "image").ok
    write_header(tmp_path / "w.gguf", "wan", {})
    header = b'{"blocks.0.cross_attn.norm_k.weight":{"dtype":"F16","shape":[0],"data_offsets":[0,0]}}'
    (tmp_path / "w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    for name in ("w.gguf", "w.safetensors"):
        assert "a video model" in report_on(tmp_path / name).errors[0]
        assert "a video model" in report_on(tmp_path / "m.yaml", f"parameters.model: {name}").errors[0]


def test_repeated_messages_are_grouped_and_a_summary_ends_the_output(tmp_path):
    entries = [f"- {{name: m{n}, overrides: {{nbatch: 8}}}}" for n in range(30)]
    (tmp_path / "index.yaml").write_text("\n".join([*entries, "- {name: x, overrides: {threads: many}}"]))
    (tmp_path / "m.yaml").write_text(CONFIG % 1)
    output = run_check(tmp_path).output
    assert output.count("nbatch is ignored") == 1
    assert "warning, 31 times: nbatch is ignored" in output
    assert "in index.yaml, entry 'm0', line 1; " in output
    assert "entry 'x', line 31: threads" in output
    assert (
        output.splitlines()[-1] == "2 paths: 1 ok, 1 wrong. 32 models: 31 ok, 1 wrong. 1 error, 32 warnings."
    )
    assert run_check("--no-group", tmp_path).output.count("nbatch is ignored") == 31


def test_a_template_file(tmp_path):
    assert report_on(tmp_path / "a.tmpl", "{{.Input}}").ok
    assert "a.tmpl:2" in report_on(tmp_path / "a.tmpl", "\n{{if .Input}}").errors[0]


def test_a_wrong_template_is_not_also_called_ignored(tmp_path):
    report = report_on(tmp_path / "m.yaml", "template.chat: '{{if .Input}}'\nparameters.model: w.gguf")
    assert (report.models[0].keys[0].status, report.warnings) == ("wrong", [])


def test_a_definition_is_checked_with_its_templates_and_its_own_lines(tmp_path):
    sound = report_on(tmp_path / "base.yaml", DEFINITION % 1)
    assert (sound.errors, sound.warnings) == ([], [])
    assert "base.yaml, line 5: threads" in report_on(tmp_path / "base.yaml", DEFINITION % "x").errors[0]
    assert report_on(tmp_path / "virtual.yaml", "name: virtual\nlicense: N/A").ok


def test_an_index_is_checked_entry_by_entry(tmp_path):
    (tmp_path / "base.yaml").write_text(DEFINITION % 1)
    report = report_on(tmp_path / "index.yaml", INDEX)
    assert {model.name: model.ok for model in report.models} == {
        "sound": True,
        "foreign": False,
        "escaping": False,
    }
    assert "entry 'foreign', line 8: backend: the backend 'vllm'" in report.errors[0]
    assert "outside the models folder" in report.errors[1]
    assert "last_seen is ignored" in report.warnings[0]


def test_what_could_never_load_is_named_before_it_is_downloaded(tmp_path):
    ncnn = "{backend: stablediffusion, parameters: {model: stablediffusion_assets}}"
    for content in (ncnn, f"config_file: '{ncnn}'"):
        assert "'stablediffusion' of 2023" in report_on(tmp_path / "a.yaml", content).errors[0]
    old = "config_file: '{backend: gpt4all-mpt, parameters: {model: ggml-mpt.bin}}'"
    assert "GGML file, which 'gpt4all-mpt' no longer" in report_on(tmp_path / "a.yaml", old).warnings[0]
    assert "oci:// URIs" in report_on(tmp_path / "a.yaml", "- {name: a, url: 'oci://a/b'}").errors[0]


def test_the_built_in_gallery_is_valid():
    report = report_on(Path(__file__).parents[3] / "gateway/gallery/index.yaml")
    assert report.models
    assert (report.errors, report.warnings) == ([], [])


@pytest.mark.skipif("CORPUS" not in os.environ, reason="set CORPUS to a folder of real LocalAI files")
def test_real_files_are_valid_or_name_their_unsupported_backend():
    paths = [path for path in Path(os.environ["CORPUS"]).rglob("*") if path.suffix in (".yaml", ".tmpl")]
    errors = [error for report in check_paths(paths, Settings()) for error in report.errors]
    assert paths
    assert [error for error in errors if "backend: the backend" not in error and "video" not in error] == []


@pytest.mark.parametrize(
    ("calls", "warning"),
    [
        ("{% for c in m.tool_calls %}<do>{{ c.function | tojson }}</do>{% endfor %}", None),
        ("", "tools get a generic one"),
        ("{{ 'x' * 10**12 }}", "The chat template in the weights failed: it builds more than"),
        ("{% if %}", "The chat template in the weights failed"),
    ],
)
def test_a_template_without_a_tool_call_format_gets_a_warning(tmp_path, calls, warning):
    template = "{% for m in messages %}{{ m.content }}" + calls + "<end>{% endfor %}"
    write_header(tmp_path / "m.gguf", "llama", {"tokenizer.chat_template": template})
    config = "name: m\nparameters:\n  model: m.gguf\n"
    for report in (report_on(tmp_path / "m.gguf"), report_on(tmp_path / "m.yaml", config)):
        assert report.ok
        assert [warning in each for each in report.warnings] == ([True] if warning else [])
