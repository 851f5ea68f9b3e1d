import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from tests.support import audio

BOTH = pytest.mark.parametrize("model", ["address", "program"])
PAINT = {"type": "function", "function": {"name": "paint", "parameters": {"type": "object"}}}


def ask(server, model, text, **fields):
    return server.openai.chat.completions.create(
        model=model, messages=[{"role": "user", "content": text}], **fields
    )


@BOTH
def test_a_chat_is_answered_whole_and_streamed(server, model):
    reply = ask(server, model, "é 🦙")
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("é 🦙", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (7, 7)
    assert (reply.llamayard["device"], reply.llamayard["ignored"]) == ("external", [])
    chunks = ask(server, model, "é 🦙", stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "é 🦙"


@BOTH
def test_embeddings_keep_their_order(server, model):
    create = server.openai.embeddings.create
    vectors = [item.embedding for item in create(model=model, input=["aaabbbb", "c"]).data]
    assert vectors == [pytest.approx([0.6, 0.8, 0]), [0, 0, 1]]
    [item] = create(model=model, input=[[3, 4, 12]], dimensions=2).data
    assert item.embedding == pytest.approx([0.6, 0.8])


def test_limits_stop_strings_and_choices(server):
    [choice] = ask(server, "program", "abcdef", max_tokens=3).choices
    assert (choice.message.content, choice.finish_reason) == ("abc", "length")
    choices = ask(server, "program", "one two three", stop=["wo t"], n=2).choices
    assert [(each.message.content, each.finish_reason) for each in choices] == [("one t", "stop")] * 2
    reply = server.openai.completions.create(model="program", prompt="ab", echo=True)
    assert reply.choices[0].text == "abab"


def test_a_server_that_overruns_its_limit_is_cut_off(server):
    choices = [chunk.choices[0] for chunk in ask(server, "program", "babble", max_tokens=5, stream=True)]
    assert choices[-1].finish_reason == "length"
    assert sum(len(choice.delta.content or "") for choice in choices) < 200


def test_a_whole_reply_is_collected_from_a_server_that_only_streams(server):
    reply = server.http.post("/v1/completions", json={"model": "program", "prompt": "only streamed"})
    assert reply.json()["choices"][0]["text"] == "only streamed"


def test_the_config_and_the_request_arrive_in_localais_fields(server):
    server.add_model(
        "tuned",
        backend="program",
        context_size=777,
        gpu_layers=3,
        stopwords=["ÉND"],
        options=["mood:calm", "quick"],
        parameters={"model": "owner/name", "batch": 32, "rope_freq_scale": 0.5, "top_k": 9},
        roles={"user": "USER: "},
        template={"chat": "<{{.Input}}>"},
    )
    reply = ask(server, "tuned", "describe", temperature=0.25, seed=5, max_tokens=900, logprobs=True)
    seen = json.loads(reply.choices[0].message.content)
    assert seen["load"] == {
        "Model": "owner/name",
        "ModelFile": str(server.models / "owner/name"),
        "ContextSize": 777,
        "NBatch": 32,
        "NGPULayers": 3,
        "Threads": 1,
        "RopeFreqScale": 0.5,
        "Options": ["mood:calm", "quick"],
    }
    assert seen["predict"] == {
        "Prompt": "<USER: describe>",
        "Seed": 5,
        "Tokens": 900,
        "TopK": 9,
        "Temperature": 0.25,
        "TopP": 0.95,
        "StopPrompts": ["ÉND"],
        "PromptCacheAll": True,
        "Messages": [{"role": "user", "content": "describe"}],
    }
    assert reply.llamayard["ignored"] == ["logprobs"]


def test_the_settings_of_vllm_arrive(server):
    keys = {
        "quantization": ("Quantization", "awq"),
        "load_format": ("LoadFormat", "safetensors"),
        "dtype": ("DType", "bfloat16"),
        "gpu_memory_utilization": ("GPUMemoryUtilization", 0.5),
        "trust_remote_code": ("TrustRemoteCode", True),
        "enforce_eager": ("EnforceEager", True),
        "disable_log_stats": ("DisableLogStatus", True),
        "swap_space": ("SwapSpace", 2),
        "max_model_len": ("MaxModelLen", 4096),
        "tensor_parallel_size": ("TensorParallelSize", 4),
    }
    engine_args = {"max_num_seqs": 8, "speculative_config": {"method": "ngram"}}
    server.add_model(
        "vllm",
        backend="program",
        prompt_cache_all=False,
        engine_args=engine_args,
        limit_mm_per_prompt={"image": 5, "video": 6, "audio": 7},
        **{key: value for key, (_, value) in keys.items()},
    )
    seen = json.loads(ask(server, "vllm", "describe", max_tokens=2000).choices[0].message.content)
    assert seen["load"].items() >= dict(keys.values()).items()
    assert [seen["load"][f"Limit{kind}PerPrompt"] for kind in ("Image", "Video", "Audio")] == [5, 6, 7]
    assert json.loads(seen["load"]["EngineArgs"]) == engine_args
    assert "PromptCacheAll" not in seen["predict"]
    shown = server.get("/admin/models/vllm")
    assert (shown["config"]["dtype"], shown["warnings"]) == ("bfloat16", [])


def test_pictures_are_passed_on(server):
    png = io.BytesIO()
    Image.new("RGB", (2, 2)).save(png, "PNG")
    encoded = base64.b64encode(png.getvalue()).decode()
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}
    reply = ask(server, "program", [{"type": "text", "text": "describe"}, picture])
    assert json.loads(reply.choices[0].message.content)["predict"]["Images"] == [encoded]


def test_calls_that_the_server_parsed_are_kept(server):
    [choice] = ask(server, "program", "call", tools=[PAINT]).choices
    [call] = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("paint", {"colour": "red"})
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Hm.")


def test_a_forced_call_that_was_not_made_is_reported(server):
    reply = ask(server, "program", "No.", tools=[PAINT], tool_choice="required")
    assert not reply.choices[0].message.tool_calls
    assert reply.llamayard["ignored"] == ["tool_choice"]
    assert reply.llamayard["tool_format"] == "generic"


def test_a_reasoning_budget_is_reported(server):
    reply = ask(server, "program", "No.", extra_body={"reasoning_budget": 5})
    assert reply.llamayard["ignored"] == ["reasoning_budget"]


def test_tokenize_and_rerank(server):
    assert server.http.post("/v1/tokenize", json={"model": "program", "content": "ab"}).json()["tokens"] == [
        97,
        98,
    ]
    body = {"model": "program", "query": "a", "documents": ["a", "b", "aaa"]}
    results = server.http.post("/v1/rerank", json=body).json()["results"]
    assert [result["index"] for result in results] == [2, 0, 1]


@pytest.mark.parametrize("seconds", [2, 200])
def test_transcription(server, seconds):
    heard = server.openai.audio.transcriptions.create(
        model="program",
        file=("a.wav", audio.encode(np.zeros(16_000 * seconds), 16_000)),
        language="nl",
        response_format="verbose_json",
    )
    assert (heard.text, heard.duration) == ("Heard in nl", seconds)


@pytest.mark.parametrize(("name", "codec"), [("wav", "pcm_s16le"), ("flac", "flac"), ("mp3", "mp3")])
def test_speech_comes_in_the_format_asked_for(server, name, codec):
    reply = server.openai.audio.speech.create(
        model="program", voice="a", input="0123456789", response_format=name
    )
    samples, rate, found = audio.decode(reply.content)
    assert (found, len(samples) / rate) == (codec, pytest.approx(1, abs=0.15))


def test_images(server):
    reply = server.openai.images.generate(
        model="program", prompt="a", size="48x32", n=2, response_format="b64_json"
    )
    assert [Image.open(io.BytesIO(base64.b64decode(item.b64_json))).size for item in reply.data] == [
        (48, 32)
    ] * 2


def test_a_server_of_2023_answers_and_its_missing_jobs_are_named(server):
    reply = server.openai.completions.create(model="old", prompt="quiet", stream=True)
    assert "".join(chunk.choices[0].text for chunk in reply) == "QUIET"
    for path, body in {"/tts": {"input": "Hi"}, "/v1/images/generations": {"prompt": "a"}}.items():
        response = server.http.post(path, json={"model": "old", **body})
        assert (response.status_code, response.json()["error"]["code"]) == (400, "unsupported_operation")
        assert "it has done: chat" in response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("text", "fields", "status", "expected"),
    [
        ("refuse", {}, 400, "that is too rude"),
        ("fail", {}, 502, "the engine is unwell"),
        ("Hi", {"response_format": {"type": "json_object"}}, 400, "GBNF"),
    ],
)
def test_a_refusal_keeps_its_status_and_its_words(server, text, fields, status, expected, stream):
    response = server.chat("program", [{"role": "user", "content": text}], stream=stream, **fields)
    assert response.status_code == status
    assert expected in response.json()["error"]["message"]


def test_vectors_that_were_not_pooled_are_refused(server):
    response = server.http.post("/v1/embeddings", json={"model": "program", "input": "unpooled"})
    assert (response.status_code, response.json()["error"]["code"]) == (502, "external_backend_failed")
