import pytest

from gateway.catalog.config.build import Source, build
from gateway.settings import Settings
from gateway.settings.http_backends import targets


@pytest.fixture
def built(tmp_path):
    backends = targets("vllm:http://gpu:8000/v1,run:/bin/run {model}")

    def build_one(config, confined=False, **settings):
        settings = Settings(models_path=tmp_path, **{"external_http_backends": backends} | settings)
        return build(Source({"backend": "vllm"} | config, "m.yaml", "m", confined=confined), settings)

    return build_one


@pytest.mark.parametrize("name", ["Qwen/Qwen3-32B", "/srv/model.gguf", "hf.co/org/repo:Q4_K_M", "s3://a/b"])
def test_the_model_is_the_servers_name_and_never_a_file(built, name):
    model = built({"parameters": {"model": name}}, confined=True).model
    assert (model.spec.weights_name, model.files, model.downloads, model.warnings) == (name, (), (), ())
    assert not model.sampling.ListFields()


def test_a_config_cannot_name_a_server_and_its_unused_keys_are_reported(built):
    keys = {"url": "http://a", "api_key": "k", "options": ["url:http://a"], "gpu_layers": 3, "dtype": "half"}
    result = built(keys | {"template": {"chat": "{{.Input}}"}, "stopwords": ["x"]}, confined=True)
    spec = result.model.spec
    assert (spec.http.url, spec.http.key, spec.options, spec.sampling.stop) == (
        "http://gpu:8000/v1",
        "",
        {},
        ["x"],
    )
    assert all(key in "".join(result.model.warnings) for key in (*keys, "template.chat"))


@pytest.mark.parametrize(
    ("name", "confined", "is_allowed"),
    [
        ("org/repo", False, True),
        ("w.gguf", True, True),
        ("org/repo", True, False),
        ("../w.gguf", True, False),
        ("--config=w.gguf", False, False),
    ],
)
def test_only_the_operator_chooses_what_a_program_loads_beyond_gguf_files(built, name, confined, is_allowed):
    assert bool(built({"backend": "run", "parameters": {"model": name}}, confined).model) == is_allowed


@pytest.mark.parametrize(
    ("config", "has", "lacks"),
    [
        ({}, {"chat", "vision", "embeddings", "rerank"}, {"speech", "infill"}),
        ({"embeddings": True}, {"embeddings"}, {"chat"}),
        ({"embeddings": False}, {"chat"}, {"embeddings"}),
        ({"known_usecases": ["FLAG_CHAT"]}, {"chat", "tools"}, {"vision", "embeddings"}),
    ],
)
def test_the_config_may_say_what_the_model_is_for(built, config, has, lacks):
    abilities = built(config).model.abilities
    assert has <= abilities and not lacks & abilities


def test_vllm_keeps_its_meaning_for_localai_without_an_http_backend(built):
    grpc = {"external_http_backends": {}, "external_grpc_backends": {"vllm": "gpu:50051"}}
    spec = built({"dtype": "half"}, **grpc).model.spec
    assert (spec.external_target, spec.vllm.dtype, spec.HasField("http")) == ("gpu:50051", "half", False)
    assert "EXTERNAL_HTTP_BACKENDS" in str(built({}, external_http_backends={}).parsed.failures[0])
