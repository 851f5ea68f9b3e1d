import math
from pathlib import Path

import pytest
from google.protobuf.json_format import MessageToDict

from backends.prompt import honoured_function_keys
from gateway.catalog import yaml
from gateway.catalog.config.build import Source, build
from gateway.catalog.config.keys import IGNORED, KEYS
from gateway.catalog.config.parser import nearest_key

ODD_VALUES = [
    *(
        "0",
        "-1",
        "1.5",
        "1e99",
        "nan",
        "9" * 30,
        "4294967296",
        "true",
        "x",
        "''",
        "~",
        "'{{'",
        "'('",
        "a/" * 900,
    ),
    *("x" * 300, r'"a\0b"', "[]", "[1, x]", "[[1]]", "[~]", "{}", "{a: {b: 1}}", "[{key: '(', word: []}]"),
]


def test_every_loading_key_reaches_the_spec(folder):
    for name in ("a.gguf", "p.gguf", "d.gguf"):
        folder.write(name, (folder.path / "w.gguf").read_bytes())
    model = folder.model("""\
        context_size: 1024
        kv_pool: 2048
        gpu_layers: 70
        threads: 3
        parallel: 2
        mmap: false
        mmlock: true
        flash_attention: on
        cache_type_k: Q8_0
        cache_type_v: q4_0
        main_gpu: "1"
        tensor_split: 3,1
        rope_scaling: yarn
        yarn_beta_fast: 16
        lora_adapter: a.gguf
        lora_scale: 0.5
        mmproj: p.gguf
        draft_model: d.gguf
        overflow: trim
        stopwords: ["END", "\\n\\n"]
        parameters: {batch: 64, n_keep: 20, rope_freq_base: 1e4, rope_freq_scale: .5, temperature: 0, seed: 7}
        """)
    spec = MessageToDict(model.spec, preserving_proto_field_name=True)
    for key in ("saved_cache", "max_image_pixels"):
        del spec["llama"][key]
    assert spec["llama"] == {
        "context_size": 1024,
        "kv_pool": 2048,
        "batch": 64,
        "gpu_layers": 70,
        "mmap": False,
        "mlock": True,
        "flash_attention": True,
        "cache_type_k": "q8_0",
        "cache_type_v": "q4_0",
        "main_gpu": 1,
        "tensor_split": [3, 1],
        "rope_scaling": "yarn",
        "yarn_beta_fast": 16,
        "rope_freq_base": 10000,
        "rope_freq_scale": 0.5,
        "mmproj": str(folder.path / "p.gguf"),
        "draft_model": str(folder.path / "d.gguf"),
        "adapters": [{"path": str(folder.path / "a.gguf"), "scale": 0.5}],
    }
    assert (spec["threads"], spec["parallel"], spec["prompt"]["trim"], spec["prompt"]["n_keep"]) == (
        3,
        2,
        True,
        20,
    )
    assert spec["sampling"].items() >= {"temperature": 0, "seed": "7", "stop": ["END", "\n\n"]}.items()
    assert model.warnings == ()


@pytest.mark.parametrize(
    ("key", "nearest"),
    [
        ("nbatch", "parameters.batch"),
        ("n_ctx", "context_size"),
        ("contxt_size", "context_size"),
        ("n_gpu_layers", "gpu_layers"),
        ("mlock", "mmlock"),
        ("stop_words", "stopwords"),
        ("temperature", "parameters.temperature"),
        ("parameters.context_size", "context_size"),
        ("parameters.voice", "tts.voice"),
        ("paramters", "parameters"),
        ("templates", "template"),
        ("favourite_colour", None),
    ],
)
def test_nearest_key(key, nearest):
    assert nearest_key(key) == nearest


def test_a_stray_key_is_named_with_its_line_and_has_no_effect(folder):
    model = folder.model("name: m\nnbatch: 4096\nparameters:\n  context_size: 99\nlow_vram: true")
    unknown, misplaced, dead = (warning.removeprefix(f"{model.path}, ") for warning in model.warnings)
    assert unknown == "line 2: nbatch is ignored: unknown key; did you mean parameters.batch?"
    assert misplaced.endswith("parameters.context_size is ignored: misplaced key; did you mean context_size?")
    assert dead.startswith("line 5: low_vram is ignored: llama.cpp no longer")
    assert (model.spec.llama.batch, model.spec.llama.context_size) == (512, 2048)


def test_keys_and_values_as_people_type_them(folder):
    clean = folder.model("context_size: 512\nmmap: true\nstopwords: [END]\nbackend: llama-cpp").spec
    typed = folder.model('Context-Size: " 512"\nMMAP: Yes\nstopwords: END\nbackend: LLaMA_cpp\nmmlock:')
    assert (typed.spec, typed.warnings) == (clean, ())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("context_size: big", "expected a whole number, not 'big'"),
        ("context_size: 4.096", "expected a whole number"),
        ("parameters.temperature: 0,7", "expected a number, such as 0.5"),
        ("threads: -2", "from 0 to 1024"),
        ("overflow: drop", "error, trim"),
        ("keep_alive: soon", "duration"),
        ("template: chat", "expected keys under it"),
        ("cutstrings: ['(']", "regular expression"),
        ("function.replace_llm_results: [{key: '['}]", "regular expression"),
        ("overrides: [a=1]", "key=type:value"),
        ("kv_pool: 100\ncontext_size: 200", "cannot hold one context"),
        ("lora_scales: [1, 2]\nlora_adapters: [a.gguf]", "2 scales for 1 adapters"),
        ("options: [n_ubatch:many]", "options.n_ubatch"),
        pytest.param(f"options: [a:{'b' * 2047}]", "at most 2,048 characters", id="long option"),
        ('options: ["a:b\\nc"]', "on one line"),
    ],
)
def test_a_wrong_value_names_file_line_and_key(folder, line, words):
    message = folder.refusal(f"name: m\n{line}")
    assert message.startswith(f"{folder.path / 'm.yaml'}, line 2: ")
    assert words in message


def test_a_repeated_key_warns_and_the_last_counts(folder):
    model = folder.model("threads: 2\nthreads: 3")
    assert model.spec.threads == 3
    assert "line 2: threads is set twice" in model.warnings[0]


def test_localais_zeros_mean_unset(folder):
    zeros = "context_size: 0\nthreads: 0\nparameters: {batch: 0, max_tokens: 0, rope_freq_scale: 0}"
    assert folder.model(zeros).spec == folder.model().spec


def test_values_out_of_their_range_in_localais_own_examples_are_adjusted_aloud(folder):
    model = folder.model("parameters: {top_p: 80, top_k: 0.9}")
    assert (model.spec.sampling.top_p, model.spec.sampling.top_k, len(model.warnings)) == (1, 0, 2)


def test_keep_alive(folder):
    assert folder.model("keep_alive: 2m").keep_alive_s == 120
    forever = folder.model("keep_alive: -1")
    assert (forever.keep_alive_s, forever.config["keep_alive"]) == (math.inf, -1)


def test_each_option_is_passed_on_or_reported(folder):
    model = folder.model("""\
        options:
        - n_ubatch: 64
        - parallel:3
        - cache_ram:8
        - use_jinja:true
        - context_shift
        - made_up:1
        """)
    assert (dict(model.spec.options), model.spec.parallel) == ({"n_ubatch": "64"}, 3)
    assert model.spec.llama.saved_cache.ram_bytes == 8 << 20
    assert [warning.split(": ")[1] for warning in model.warnings] == [
        "options.context_shift is ignored",
        "options.made_up is ignored",
    ]
    assert "always have a cap" in folder.model("options: ['cache_ram:-1']").warnings[0]


@pytest.mark.parametrize("name", ["spec_type", "speculative_type", "--spec-type"])
def test_the_kind_of_draft_is_an_option(folder, name):
    model = folder.model(f"options: ['{name}:draft-mtp, ngram_mod', '--spec-draft-n-max:2']")
    assert (dict(model.spec.options), model.spec.llama.n_draft) == ({"spec_type": "draft-mtp,ngram-mod"}, 2)
    assert not model.warnings
    off = folder.model(f"options: ['{name}:none']").spec
    assert (off.llama.HasField("speculation"), off.llama.speculation, dict(off.options)) == (True, False, {})
    other = folder.model(f"options: ['{name}:draft-eagle3']")
    assert "not 'draft-eagle3'" in other.warnings[0]
    assert not other.spec.options


@pytest.mark.parametrize("backend", ["llama", "diffusion", "mine"])
@pytest.mark.slow
def test_no_value_of_any_key_raises(folder, backend):
    folder.configure(python_backends={"mine": "module:Class"})
    for key in (key for key, row in KEYS.items() if backend != "diffusion" or row.backends != ("llama",)):
        for value in ODD_VALUES:
            config = {"backend": backend, "parameters.model": "w.gguf"} | yaml.load_located(
                f"{key}: {value}", "f"
            )
            built = build(Source(config, "f", "m"), folder.settings)
            assert built.model or built.parsed.failures or key == "alias", (key, value)


def test_the_function_keys_are_those_that_the_worker_reads():
    assert {
        key.removeprefix("function.") for key in KEYS if key.startswith("function.")
    } == honoured_function_keys


def test_the_manual_lists_every_key():
    docs = Path(__file__).parents[4] / "docs"
    manual = (docs / "models.md").read_text() + (docs / "localai.md").read_text()
    listed = [key for key in (*KEYS, *IGNORED) if not key.startswith("function.")]
    assert [key for key in listed if f"`{key}`" not in manual] == []
