import json

import pytest

from gateway.catalog import yaml
from gateway.catalog.config.build import Source, build
from gateway.catalog.config.keys import IGNORED
from gateway.catalog.config.vllm import PARSERS
from gateway.settings import Settings


@pytest.fixture
def built(tmp_path):
    settings = Settings(models_path=tmp_path, external_grpc_backends={"vllm": "/opt/vllm/run.sh"})

    def create(text, backend="vllm", confined=False):
        config = yaml.load_located(f"backend: {backend}\nparameters: {{model: w.gguf}}\n{text}", "f")
        return build(Source(config, "f", "m", confined=confined), settings)

    return create


def test_engine_args_keep_their_types(built):
    model = built(
        "engine_args:\n  seqs: 8\n  share: 0.5\n  eager: true\n  nested: {names: [a, 2], rev: '12'}"
    ).model
    expected = {"seqs": 8, "share": 0.5, "eager": True, "nested": {"names": ["a", 2], "rev": "12"}}
    assert json.loads(model.spec.vllm.engine_args) == expected


@pytest.mark.parametrize(
    "line",
    [
        "gpu_memory_utilization: 90",
        "max_model_len: long",
        "engine_args: [a]",
        "limit_mm_per_prompt: {images: 2}",
    ],
)
def test_a_bad_value_is_wrong_only_where_it_would_be_sent(built, line):
    key = line.partition(":")[0]
    [failure] = built(line).parsed.failures
    assert f"{key}: expected" in failure.cause
    assert any(f"{key} is ignored" in warning for warning in built(line, "llama").model.warnings)


@pytest.mark.parametrize("line", ["trust_remote_code: true", "engine_args: {worker_cls: a.B}"])
def test_only_the_operator_can_let_a_backend_run_code(built, line):
    assert built(line).model
    [failure] = built(line, confined=True).parsed.failures
    assert "run other code" in failure.cause
    assert built("trust_remote_code: false\ndtype: half", confined=True).model


def test_every_key_has_a_reason_for_other_backends():
    assert PARSERS.keys() <= IGNORED.keys()
