"""Imports that start a child process: llama.cpp's check of the weights, and the converter."""

import pytest

from gateway.errors import YardError
from tests.support.checkpoints import write_checkpoint
from tests.support.headers import write_header

pytestmark = pytest.mark.slow


def test_blob_that_llama_cpp_refuses(machine, yard, tmp_path):
    blob = write_header(tmp_path / "blob", "unheard").read_bytes()
    machine.ollama.put("new", model=blob)
    with pytest.raises(YardError, match=r"unknown model architecture.*Ollama's own engine") as raised:
        machine.take("new")
    assert str(machine.ollama.blob(blob)) in raised.value.cause
    assert not [path for path in yard.models.rglob("*") if path.is_symlink() or path.is_file()]


def test_cached_safetensors_are_converted(machine, yard):
    cache = machine.home / ".cache/huggingface/hub"
    write_checkpoint(cache / "models--org--Tiny/snapshots/1", "llama3")
    write_checkpoint(cache / "models--org--Odd/snapshots/1", "llama3", model_type="vit")
    listed = machine.listed()
    assert listed["huggingface@org/Tiny"]["needs_conversion"]
    assert "cannot be converted" in listed["huggingface@org/Odd"]["problem"]
    assert machine.take("org/Tiny").facts.file_type == "F16"
    assert yard.delete("tiny") == ["tiny.yaml", "tiny.f16.gguf"]
