import re
import shlex

import gguf
import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.server import llamayard
from tests.support.tiny_ggjt import write_twins


def test_the_command_in_the_error_makes_a_2023_model_answer(serve):
    server = serve()
    twin, old = write_twins(server.models)
    old = old.rename(old.with_name("my llama's.ggmlv3.q4_K_M.bin"))
    before = old.read_bytes()
    server.add_model("old", old, backend="llama", rms_norm_eps=5e-6)
    (command,) = re.findall(r"`llamayard (convert .*?)`", server.chat("old").json()["error"]["message"])

    result = server.cli(*shlex.split(command))
    new = old.with_suffix(".gguf")
    assert result.returncode == 0, result.stderr
    assert f"Wrote {new}" in result.stdout
    assert old.read_bytes() == before

    server.add_model("old", new, backend="llama")
    converted, expected = (
        server.openai.completions.create(model=name, prompt="Hi the red", max_tokens=12, temperature=0)
        for name in ("old", twin.stem)
    )
    assert converted.choices[0].text == expected.choices[0].text != ""


def test_the_epsilon_comes_from_the_config_and_a_result_is_kept_unless_forced(tmp_path):
    _, old = write_twins(tmp_path)
    (tmp_path / "a.yaml").write_text(f"rms_norm_eps: 1e-5\nparameters:\n  model: {old.name}\n")

    def header(key):
        return gguf.GGUFReader(old.with_suffix(".gguf")).fields[f"llama.{key}"].contents()

    assert llamayard("convert", old.name, cwd=tmp_path).returncode == 0
    assert header("attention.layer_norm_rms_epsilon") == pytest.approx(1e-5)
    again = llamayard("convert", old.name, "--context-size", 4096, cwd=tmp_path)
    assert (again.returncode, header("context_length")) == (1, 2048)
    assert "--force" in again.stderr
    assert llamayard("convert", old.name, "--context-size", 4096, "--force", cwd=tmp_path).returncode == 0
    assert header("context_length") == 4096


def test_a_folder_converts_beside_itself(tmp_path):
    folder = write_checkpoint(tmp_path / "tiny.v2", "qwen3")
    assert llamayard("convert", ".", "--quantize", "Q8_0", cwd=folder).returncode == 0
    file_type = gguf.GGUFReader(tmp_path / "tiny.v2.gguf").fields["general.file_type"].contents()
    assert file_type == gguf.LlamaFileType.MOSTLY_Q8_0


def test_another_format_is_named_without_a_traceback(tmp_path):
    (tmp_path / "old.bin").write_bytes(b"fmgg" + bytes(100))
    result = llamayard("convert", "old.bin", cwd=tmp_path)
    assert result.returncode == 1
    assert "is a GGMF file" in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.glob("*.gguf"))
