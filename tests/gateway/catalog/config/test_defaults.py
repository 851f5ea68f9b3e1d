import pytest

from gateway import machine
from tests.support.headers import write_header


@pytest.mark.parametrize(
    ("trained", "keys", "setting", "context"),
    [
        (2048, "", 0, 2048),
        (131072, "", 0, 32768),
        (131072, "reranking: true", 0, 8192),
        (131072, "context_size: -1", 0, 131072),
        (131072, "kv_pool: 1024", 0, 1024),
        (2048, "", 700, 700),
        (2048, "context_size: 4096", 700, 4096),
    ],
)
def test_context(folder, trained, keys, setting, context):
    write_header(folder.path / "x.gguf", "llama", {".context_length": trained})
    folder.configure(context_size=setting)
    model = folder.model(keys, "x.gguf")
    assert model.spec.llama.context_size == context
    assert model.context_is_default == (not setting and "context_size" not in keys)


def test_learned_positions_cap_the_context_aloud(folder):
    write_header(folder.path / "x.gguf", "gpt2", {".context_length": 1024}, ["position_embd.weight"])
    model = folder.model("context_size: 4096", "x.gguf")
    assert model.spec.llama.context_size == 1024
    assert "context_size is 1024, not 4096" in model.warnings[0]


@pytest.mark.parametrize(
    ("cpu_max", "threads"), [("200000 100000", 2), ("50000 100000", 1), ("max 100000", 3)]
)
def test_threads_follow_the_quota_unless_they_are_set(folder, tmp_path, monkeypatch, cpu_max, threads):
    (cgroup := tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (cgroup / "cpu.max").write_text(cpu_max)
    allowed = 3 if cpu_max.startswith("max") else 16
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(allowed)))
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 16)
    monkeypatch.setattr(machine, "cpu_threads", lambda count=machine.cpu_threads: count(tmp_path))
    folder.configure(threads=0)
    model = folder.model()
    assert (model.spec.threads, model.sources["threads"]) == (threads, "CPU quota")
    folder.configure(threads=5)
    assert folder.model().spec.threads == 5
    assert folder.model("threads: 7").spec.threads == 7


def test_sampling_comes_from_the_config_then_the_header_then_the_defaults(folder):
    write_header(
        folder.path / "x.gguf", "llama", {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    )
    model = folder.model("parameters: {top_k: 5}", "x.gguf")
    keys = ("top_k", "temperature", "top_p")
    assert [model.config["parameters"][key] for key in keys] == [5, 0.6, 0.95]
    assert [model.sources[f"parameters.{key}"] for key in keys] == [
        f"{model.path}, line 1",
        "GGUF header",
        "default",
    ]
