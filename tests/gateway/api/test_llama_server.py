"""llama-server's routes, on scripted workers and on a tiny model with fill-in-the-middle tokens."""

import pytest

from backends.protocol import worker_pb2 as pb
from gateway.api.common.timings import timings
from tests.support.dialects import COLOUR, events, job_in, refusal
from tests.support.server import HI
from tests.support.tiny_models import write_tiny_lora, write_tiny_model

GAP = {"input_prefix": "a", "input_suffix": "b"}
FIM_IDS = {"pre": 10, "suf": 11, "mid": 12, "rep": 13, "sep": 14}
TIMINGS = [f"timings/{phase}_{key}" for phase in ("prompt", "predicted") for key in ("n", "ms", "per_second")]
# What llama.vim sends as the user types, and when it has gathered a chunk.
VIM_TYPING = GAP | {
    "id_slot": 0,
    "input_extra": [{"text": " apple" * 40, "time": [1, 2], "filename": "a.py"}],
    "prompt": "c",
    "n_predict": 8,
    "stop": [],
    "n_indent": 4,
    "top_k": 40,
    "top_p": 0.9,
    "stream": False,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 250,
    "response_fields": ["content", *TIMINGS, "truncated", "tokens_cached"],
}
VIM_WARM_UP = VIM_TYPING | dict.fromkeys(("input_prefix", "input_suffix", "prompt"), "")
VIM_WARM_UP |= {"n_predict": 0, "samplers": [], "t_max_predict_ms": 1, "response_fields": [""]}


@pytest.fixture(scope="module")
def server(dialects, tmp_path_factory):
    weights = write_tiny_model(tmp_path_factory.mktemp("coder") / "coder.gguf")
    overrides = [f"tokenizer.ggml.fim_{role}_token_id=int:{token}" for role, token in FIM_IDS.items()]
    dialects.add_model("coder", weights, context_size=256, overrides=overrides)
    dialects.add_model("no-coder", weights, context_size=256)
    dry = {"model": str(weights), "dry_multiplier": 100, "dry_sequence_breakers": ["apple"]}
    dialects.add_model("dry", weights, context_size=256, parameters=dry)
    lora = write_tiny_lora(dialects.models / "coder-lora.gguf")
    dialects.add_model("tuned", weights, context_size=256, lora_adapters=[lora.name], lora_scales=[0])
    dialects.add_scripted("indented", {"tokens": ["a\n", "  b\n", " c", "d"], "delay_s": 0.01})
    return dialects


def post(server, model="coder", path="/completion", **fields):
    return server.http.post(path, json={"model": model, "prompt": "Hi", **fields})


def tiny(server, path="/completion", **fields):
    response = post(server, path=path, **{"n_predict": 6, "temperature": 0, "ignore_eos": True} | fields)
    assert response.status_code == 200, response.text
    return events(response) if fields.get("stream") else response.json()


def sent(server, path="/completion", **fields):
    return job_in(post(server, "echo", path, **fields).json()["content"])


def tokens_of(server, text):
    return server.http.post("/tokenize", json={"model": "coder", "content": text}).json()["tokens"]


def test_result(server):
    result = tiny(server, prompt=" apple apple", return_tokens=True, seed=7)
    timed = result["timings"]
    assert (result["stop"], result["stop_type"], result["truncated"]) == (True, "limit", False)
    assert len(result["tokens"]) == result["tokens_predicted"] == timed["predicted_n"] == 6
    assert timed["prompt_n"] + timed["cache_n"] == result["tokens_evaluated"]
    assert timed["predicted_ms"] == pytest.approx(result["llamayard"]["decode_ms"], abs=0.1)
    assert result["generation_settings"].items() >= {"n_predict": 6, "seed": 7, "n_ctx": 256}.items()
    assert result["prompt"].endswith("apple apple")
    assert tiny(server)["tokens"] == []


def test_stream_has_the_same_text_tokens_and_probabilities(server):
    whole = tiny(server, return_tokens=True, n_probs=3)
    *pieces, last = tiny(server, stream=True, n_probs=3)
    assert "".join(piece["content"] for piece in pieces) == whole["content"]
    assert [token for piece in pieces for token in piece["tokens"]] == whole["tokens"]
    assert [entry["id"] for piece in pieces for entry in piece["completion_probabilities"]] == whole["tokens"]
    assert {len(entry["top_logprobs"]) for entry in whole["completion_probabilities"]} == {3}
    assert (pieces[-1]["stop"], pieces[-1]["tokens_predicted"]) == (False, 6)
    assert (last["stop"], last["content"], last["timings"]["predicted_n"]) == (True, "", 6)


def test_every_form_of_prompt(server):
    start = tiny(server, prompt="Hi", n_predict=0)["tokens_evaluated"] - len(ids := tokens_of(server, "Hi"))
    results = tiny(server, prompt=["Hi", {"prompt_string": "Hi"}, ids, [*ids, "Hi", 20], ["Hi", 20]])
    sizes = [start + len(ids), start + len(ids), len(ids), 2 * len(ids) + 1, start + len(ids) + 1]
    assert [(result["index"], result["tokens_evaluated"]) for result in results] == list(enumerate(sizes))
    assert tiny(server, prompt=[20, 21, "Hi"])["tokens_evaluated"] == 2 + len(ids)


def test_completions_of_one_seed_differ_and_repeat(server):
    first, again = (
        [result["tokens"] for result in tiny(server, n_cmpl=2, seed=1, temperature=50, return_tokens=True)]
        for _ in range(2)
    )
    assert first == again
    assert first[0] != first[1]


def test_logit_bias_in_each_form(server):
    apple = tokens_of(server, " apple")[-1]
    for bias in ([[apple, 100]], {str(apple): 100}):
        assert tiny(server, logit_bias=bias)["content"] == " apple" * 6
    assert set(tiny(server, logit_bias=[[" apple", 100]], return_tokens=True)["tokens"]) <= set(
        tokens_of(server, " apple")
    )
    likeliest = tiny(server, return_tokens=True)["tokens"][0]
    assert likeliest not in tiny(server, logit_bias=[[likeliest, False]], return_tokens=True)["tokens"]


def test_full_context(server):
    assert tiny(server, prompt=[20] * 253)["truncated"]
    error = post(server, prompt=[20] * 300).json()["error"]
    assert (error["code"], error["type"]) == (400, "exceed_context_size_error")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [
        ({}, "a\n  b\n cd", "eos"),
        ({"stop": ["b", ""]}, "a\n  ", "word"),
        ({"n_predict": 1}, "a\n", "limit"),
        ({"n_indent": 2}, "a\n  b\n ", "limit"),
        ({"t_max_predict_ms": 1}, "a\n  b\n", "limit"),
    ],
)
def test_ways_to_stop(server, stream, fields, content, stop_type):
    response = post(server, "indented", stream=stream, **fields)
    pieces = events(response) if stream else [response.json()]
    assert "".join(piece["content"] for piece in pieces) == content
    assert (pieces[-1]["stop_type"], pieces[-1]["has_new_line"]) == (stop_type, True)
    assert pieces[-1]["stopping_word"] == ("b" if stop_type == "word" else "")


def test_response_fields(server):
    fields = ["content", "generation_settings/n_predict", "absent", "content/x"]
    expected = {"content": "Hello", "generation_settings/n_predict": 1}
    assert post(server, "hello", n_predict=1, response_fields=fields).json() == expected


def test_unlisted_samplers_are_off(server):
    sampling = sent(server, samplers="kit", top_k=5, temperature=0.5)["sampling"]
    assert (
        sampling.items() >= {"top_k": 5, "top_p": 1, "min_p": 0, "temperature": 0.5, "infill": True}.items()
    )


@pytest.mark.parametrize(
    ("fields", "ignored"),
    [
        ({"cache_prompt": True, "id_slot": -1, "samplers": "edskypmxt", "timings_per_token": False}, []),
        ({"cache_prompt": False, "id_slot": 0, "top_n_sigma": 2}, ["top_n_sigma", "cache_prompt", "id_slot"]),
        ({"samplers": ["temperature", "top_k"], "dry_base": 2}, []),
        ({"samplers": ["top_k", "penalties"]}, ["samplers"]),
        ({"samplers": ["top_k", "top_k"]}, ["samplers"]),
        (
            {"samplers": "kt", "dry_multiplier": 1, "xtc_probability": 1},
            ["dry_multiplier", "xtc_probability"],
        ),
        ({"samplers": ["top_k"], "top_p": 0.5}, ["top_p"]),
    ],
)
def test_ignored(server, fields, ignored):
    assert post(server, "hello", **fields).json()["llamayard"]["ignored"] == ignored


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/completion", {"prompt": []}, "prompt"),
        ("/completion", {"lora": [{"id": 0, "scale": 1}]}, "lora[0].id"),
        ("/completion", {"lora": [{"path": "coder-lora.gguf", "scale": 1}]}, "lora[0].id"),
        ("/completion", {"dry_sequence_breakers": ["a"] * 65}, "dry_sequence_breakers"),
        ("/completion", {"xtc_probability": 2}, "xtc_probability"),
        ("/completion", {"prompt": [1, [2]]}, "prompt"),
        ("/completion", {"prompt": [10**6]}, "prompt"),
        ("/completion", {"prompt": {"prompt_string": "", "multimodal_data": "x"}}, "prompt.multimodal_data"),
        ("/completion", {"grammar": 'root ::= "a"', "json_schema": {}}, "grammar"),
        ("/completion", {"n_probs": 1, "post_sampling_probs": True}, "post_sampling_probs"),
        ("/completion", {"logit_bias": [[1]]}, "logit_bias[0][1]"),
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        ("/infill", GAP | {"input_extra": [{"filename": "a"}]}, "input_extra[0].text"),
        ("/infill", GAP | {"input_extra": [{"filename": 1, "text": "a"}]}, "input_extra[0].filename"),
        ("/infill", GAP | {"model": "no-coder"}, "model"),
    ],
)
def test_refusals(server, path, fields, param):
    response = post(server, path=path, stream=True, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_crash_ends_a_stream_with_an_error(server, dying):
    assert events(post(server, dying, stream=True))[-1]["error"]["reason"] == "worker_crashed"


def test_infill_follows_the_repository_pattern(server):
    def text(role):
        ids = {"model": "coder", "tokens": [FIM_IDS[role]]}
        return server.http.post("/detokenize", json=ids).json()["content"]

    extra = [{"filename": "x.py", "text": "one"}]
    prompt = tiny(server, "/infill", **GAP, prompt="c", input_extra=extra)["prompt"]
    expected = "{rep}project\n{sep}x.py\none{sep}filename\n{pre}ac{suf}b{mid}"
    assert prompt.replace(" ", "").endswith(expected.format(**{role: text(role) for role in FIM_IDS}))


def test_llama_vim_warms_the_cache_and_then_types(server):
    assert server.http.post("/infill", json=VIM_WARM_UP | {"model": "coder"}).json() == {}
    response = server.http.post("/infill", json=VIM_TYPING | {"model": "coder"})
    # The plugin looks for this text before it parses a reply.
    assert '"content":"' in response.text
    result = response.json()
    assert list(result) == VIM_TYPING["response_fields"]
    assert result["timings/prompt_n"] < 10 < 40 < result["tokens_cached"]


def test_empty_suffix_fills_in_the_middle_where_it_was_meant(server):
    def size(model, **fields):
        request = {"model": model, "prompt": "Hi", "stream": False, "options": {"num_predict": 1}, **fields}
        return server.http.post("/api/generate", json=request).json()["prompt_eval_count"]

    def openai_size(model, **fields):
        return post(server, model, "/v1/completions", max_tokens=1, **fields).json()["usage"]["prompt_tokens"]

    plain = openai_size("coder")
    assert size("coder", suffix="") == openai_size("coder", suffix="") == plain + 3
    assert size("coder", suffix="", raw=True) == openai_size("no-coder", suffix="") == plain
    go_client = {"suffix": "", "system": "", "template": ""}
    assert size("coder", **go_client) == size("no-coder", suffix="") == size("coder") > plain + 3


def test_show_lists_insert(server):
    assert "insert" in server.http.post("/api/show", json={"model": "coder"}).json()["capabilities"]
    assert "insert" not in server.http.post("/api/show", json={"model": "no-coder"}).json()["capabilities"]


def test_apply_template_gives_the_prompt_of_a_chat(server):
    def applied(**fields):
        return server.http.post("/apply-template", json={"model": "coder", "messages": HI, **fields}).json()

    prompt = applied()["prompt"]
    assert prompt == applied(add_generation_prompt=False)["prompt"] + "<|im_start|>assistant\n"
    chat_size = server.chat("coder", HI, max_tokens=1).json()["usage"]["prompt_tokens"]
    assert tiny(server, prompt=prompt)["tokens_evaluated"] == chat_size
    assert applied(temperature=0)["llamayard"]["ignored"] == ["temperature"]


def test_props_describes_a_model_without_its_folder(server):
    tiny(server)
    response = server.http.get("/props", params={"model": "coder"})
    props = response.json()
    assert (props["default_generation_settings"]["n_ctx"], props["is_sleeping"]) == (256, False)
    assert props["model_path"].endswith(".gguf")
    assert "/" not in props["model_path"]
    assert "<|im_start|>" in props["chat_template"]
    assert props["total_slots"] >= 1
    assert server.http.get("/props", params={"model": "absent"}).json()["error"]["type"] == "not_found_error"


def test_health_is_public_and_a_request_needs_no_model_name(serve, tmp_path):
    server = serve(API_KEY="secret")
    weights = write_tiny_model(tmp_path / "tiny.gguf")
    overrides = [f"tokenizer.ggml.fim_{role}_token_id=int:{token}" for role, token in FIM_IDS.items()]
    server.add_model("a-plain", weights)
    server.add_model("b-coder", weights, context_size=128, overrides=overrides)
    wrong, right = ({"authorization": f"Bearer {key}"} for key in ("wrong", "secret"))
    assert server.http.get("/health", headers=wrong).json() == {"status": "ok"}
    assert server.http.get("/props", headers=wrong).json()["error"]["type"] == "authentication_error"
    props = server.http.get("/props", headers=right).json()
    assert (props["model_alias"], props["is_sleeping"]) == ("a-plain", True)
    assert (
        server.http.post("/infill", json=GAP | {"n_predict": 1}, headers=right).json()["model"] == "b-coder"
    )


def test_top_level_json_schema(server):
    assert sent(server, json_schema={})["constraint"] == {"json_schema": "{}", "param": "json_schema"}
    text = server.chat("coder", HI, json_schema={"const": "red"}).json()["choices"][0]["message"]["content"]
    assert text.strip() == '"red"'
    other = {"type": "json_object", "schema": {"const": 1}}
    both = server.chat("hello", HI, json_schema=COLOUR, response_format=other)
    assert refusal(both)["param"] == "json_schema"
    for agreeing in ({"type": "json_object"}, {"type": "json_schema", "json_schema": {"schema": COLOUR}}):
        reply = server.chat("echo", HI, json_schema=COLOUR, response_format=agreeing).json()
        assert "colour" in job_in(reply["choices"][0]["message"]["content"])["constraint"]["json_schema"]


@pytest.mark.parametrize(
    ("path", "fields", "limit"),
    [
        ("/v1/chat/completions", {"messages": HI}, "max_tokens"),
        ("/v1/completions", {"prompt": "Hi"}, "max_tokens"),
        ("/v1/responses", {"input": "Hi"}, "max_output_tokens"),
    ],
)
def test_n_predict_on_openais_routes(server, path, fields, limit):
    for more, count, ignored in (({}, 2, []), ({limit: 3}, 3, ["n_predict"])):
        reply = server.http.post(path, json={"model": "counting", "n_predict": 2, **fields, **more}).json()
        assert reply["usage"].get("completion_tokens", reply["usage"].get("output_tokens")) == count
        assert reply["llamayard"]["ignored"] == ignored


def test_each_name_of_the_token_limit(server):
    for name in ("n_predict", "max_tokens", "max_completion_tokens"):
        assert post(server, "counting", **{name: 2}).json()["tokens_predicted"] == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields"),
    [("chat/completions", {"messages": HI}), ("completions", {}), ("responses", {"input": "Hi"})],
)
def test_openai_routes_have_timings(server, path, fields, stream):
    body = {"model": "hello", "stream": stream, **(fields or {"prompt": "Hi"})}
    response = server.http.post(f"/v1/{path}", json=body)
    timed = (events(response)[-1] if stream else response.json())["timings"]
    assert (timed["prompt_n"], timed["predicted_n"]) == (5, 2)


def test_rates_leave_out_cached_tokens_and_the_first_token():
    end = pb.Finished(prompt_tokens=30, cached_tokens=10, completion_tokens=5, prefill_ms=100, decode_ms=200)
    timed = timings([end])
    assert (timed["prompt_n"], timed["prompt_per_second"], timed["predicted_per_second"]) == (20, 200, 20)
    assert set(timings([pb.Finished()]).values()) == {0}


def test_dry_comes_from_the_config_and_from_each_dialect(server):
    apple = tokens_of(server, " apple")[-1]
    fields = {"prompt": " apple" * 8, "temperature": 0, "max_tokens": 4, "logit_bias": {apple: 50}}
    assert post(server, "dry", **fields).json()["content"] == " apple" * 4
    reply = post(server, "dry", **fields, dry_sequence_breakers=[]).json()
    assert not reply["content"].startswith(" apple")
    assert reply["generation_settings"]["dry_sequence_breakers"] == []
    extra = {"dry_sequence_breakers": ["x"], "samplers": ["top_k", "dry", "temperature"]}
    reply = post(server, "dry", "/v1/completions", **fields, **extra).json()
    assert not reply["choices"][0]["text"].startswith(" apple")
    assert reply["llamayard"]["ignored"] == ["samplers"]
    options = {"dry_multiplier": 0.5, "dry_allowed_length": 3.0, "xtc_probability": 0.25}
    reply = post(server, "echo", "/api/generate", options=options, stream=False).json()
    assert job_in(reply["response"])["sampling"].items() >= options.items()


def test_a_request_chooses_among_the_adapters_of_the_config(server):
    listed = server.http.get("/lora-adapters", params={"model": "tuned"}).json()
    assert listed == [{"id": 0, "path": "coder-lora.gguf", "scale": 0}]
    lora = [{"id": 0, "scale": 1}]
    assert tiny(server, model="tuned", lora=lora)["content"] != tiny(server, model="tuned")["content"]
    chat = {"model": "tuned", "messages": HI, "temperature": 0, "max_completion_tokens": 6}
    plain, tuned = (server.openai.chat.completions.create(**chat, extra_body={"lora": x}) for x in ([], lora))
    assert plain.choices[0].message.content != tuned.choices[0].message.content
