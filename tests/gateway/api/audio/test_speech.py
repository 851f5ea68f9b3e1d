import base64
import io
import json
import wave

import numpy as np
import pytest

from backends.markers import PAUSED
from tests.support import audio
from tests.support.server import wait_for

SHORT = "Good morning. How are you?"
# Minutes of work: only a cancel ends it within a test.
ENDLESS = "The river runs down to the sea.\n\n" * 3000


def speak(server, path="/v1/audio/speech", **fields):
    return server.http.post(path, json={"model": "steady", "input": SHORT, **fields})


def receipt(response):
    return json.loads(response.raise_for_status().headers["x-llamayard"])


def seconds(response):
    samples, rate, _ = audio.decode(response.raise_for_status().content)
    return len(samples) / rate


@pytest.fixture(scope="module")
def spoken_s(server):
    return seconds(speak(server, response_format="wav"))


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("name", "codec", "media_type"),
    [
        ("wav", "pcm_s16le", "audio/wav"),
        ("mp3", "mp3", "audio/mpeg"),
        ("opus", "opus", "audio/ogg"),
        ("flac", "flac", "audio/flac"),
        ("aac", "aac", "audio/aac"),
    ],
)
def test_each_format_holds_the_whole_speech(server, spoken_s, name, codec, media_type, stream):
    response = speak(server, response_format=name, stream=stream)
    samples, rate, found = audio.decode(response.content)
    assert (found, response.headers["content-type"]) == (codec, media_type)
    assert len(samples) / rate == pytest.approx(spoken_s, abs=0.15)
    assert np.abs(samples).max() > 0.5
    assert receipt(response)["ignored"] == []


def test_pcm_is_24_khz_as_openai_documents(server, spoken_s):
    assert len(speak(server, response_format="pcm").content) / 2 / 24_000 == pytest.approx(spoken_s, abs=0.01)


def test_the_official_client_gets_mp3_and_its_voice_falls_back(server):
    reply = server.openai.audio.speech.create(model="piper-ljspeech", voice="alloy", input=SHORT)
    assert audio.decode(reply.content)[2] == "mp3"
    found = receipt(reply.response)
    assert (found["ignored"], found["device"].upper()) == (["voice"], "CPU")


def test_localai_of_2023_names_the_onnx_file_and_gets_a_wav_that_states_its_length(server):
    response = speak(
        server, "/tts", model=next(server.models.glob("*ljspeech*.onnx")).name, sample_rate=16_000
    )
    with wave.open(io.BytesIO(response.raise_for_status().content)) as file:
        assert (file.getframerate(), file.getnframes()) == (16_000, (len(response.content) - 44) // 2)


def test_events_carry_the_same_file_and_end_with_the_receipt(server, spoken_s):
    lines = speak(server, response_format="pcm", stream_format="sse").text.split("\n\n")[:-1]
    *deltas, done = (json.loads(line.removeprefix("data: ")) for line in lines)
    pcm = b"".join(base64.b64decode(delta["audio"]) for delta in deltas)
    assert len(pcm) / 2 / 24_000 == pytest.approx(spoken_s, abs=0.01)
    assert (done["type"], done["llamayard"]["decode_ms"] > 0) == ("speech.audio.done", True)


def test_speed_shortens_the_speech(server, spoken_s):
    assert seconds(speak(server, response_format="wav", speed=2)) < 0.75 * spoken_s


@pytest.mark.parametrize("name", ["wav", "mp3", "opus", "flac", "pcm"])
def test_audio_starts_before_the_text_is_finished_and_leaving_cancels(server, name):
    body = {"model": "steady", "input": ENDLESS, "response_format": name}
    with server.http.stream("POST", "/v1/audio/speech", json=body) as response:
        chunks, received = response.iter_raw(), 0
        while received < 4000:
            received += len(next(chunks))
        assert [request["id"] for request in server.get("/admin/requests")] == [
            receipt(response)["request_id"]
        ]
        [worker] = server.workers("steady")
    wait_for(lambda: not server.get("/admin/requests"))
    assert speak(server, input="Yes.").status_code == 200
    assert server.workers("steady")[0]["pid"] == worker["pid"]


def test_a_listener_who_stops_reading_holds_up_nobody_and_misses_nothing(server):
    # Long pauses fill every buffer on the way at little cost.
    server.add_model("halting", server.models / "piper-ljspeech.onnx", options=["sentence_silence:5"])
    body = {"model": "halting", "input": "Oh. " * 20, "response_format": "pcm", "speed": 0.25}
    with server.http.stream("POST", "/tts", json=body | {"sample_rate": 48_000}) as response:
        wait_for(lambda: server.get("/admin/requests")[0]["phase"] == PAUSED)
        assert seconds(speak(server, model="halting", input="Yes.")) > 0
        assert len(response.read()) / 2 / 48_000 > 19 * 5 / 0.25


def test_fields_that_piper_cannot_honour_are_in_the_receipt(server):
    response = speak(server, input="Hi", instructions="Whisper", language="de", **{"mö\r\nd": 1})
    assert sorted(receipt(response)["ignored"]) == ["instructions", "language", "mö\r\nd"]
    assert receipt(speak(server, input="Hi", language="en-GB", voice="default"))["ignored"] == []


@pytest.mark.parametrize("text", ["...", "[[h]] \0\x01 <speak>🦙 漢字", "a" * 700])
def test_odd_text_still_gives_a_file(server, text):
    assert seconds(speak(server, input=text, response_format="wav", speed=4)) > 0


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": "a" * 100_001}, "input"),
        ({"voice": "nobody"}, "voice"),
        ({"speed": 5}, "speed"),
        ({"speed": 0}, "speed"),
        ({"response_format": "midi"}, "response_format"),
        ({"response_format": "opus", "sample_rate": 22_050}, "sample_rate"),
        ({"stream_format": "morse"}, "stream_format"),
        ({"model": "whisper-tiny"}, "model"),
    ],
)
def test_bad_fields_are_named(server, fields, param):
    response = speak(server, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_blank_text_is_called_blank(server):
    response = speak(server, input=" \n")
    assert response.status_code == 400
    assert "Invalid input: it is blank" in response.json()["error"]["message"]


def test_placement_is_measured_and_a_gpu_wish_is_answered(server):
    voice = next(server.models.glob("*ljspeech*.onnx"))
    server.add_model("hopeful", voice, gpu_layers=9)
    server.add_model("demanding", voice, gpu_required=True)
    speak(server, model="hopeful", input="Hi").raise_for_status()
    [worker] = server.workers("hopeful")
    [device] = worker["placement"]["devices"]
    assert device["name"] == "CPU"
    assert device["weights_bytes"] > voice.stat().st_size / 2
    assert any("gpu_layers is 9" in warning for warning in worker["warnings"])
    assert "requires a GPU" in speak(server, model="demanding").json()["error"]["message"]


@pytest.mark.parametrize(
    ("name", "weights", "settings", "expected"),
    [
        ("lonely", None, None, "lonely.onnx.json"),
        ("hollow", None, b"{}", "lacks the key"),
        ("clipped", 100_000, ..., "not a whole ONNX model"),
    ],
)
def test_a_broken_voice_is_explained(server, name, weights, settings, expected):
    voice = next(server.models.glob("*ljspeech*.onnx"))
    (server.models / f"{name}.onnx").write_bytes(voice.read_bytes()[: weights or 4096])
    if settings:
        whole = voice.with_suffix(".onnx.json").read_bytes()
        (server.models / f"{name}.onnx.json").write_bytes(whole if settings is ... else settings)
    server.add_model(name, backend="piper", parameters={"model": f"{name}.onnx"})
    response = speak(server, model=name)
    assert response.status_code == 503
    assert expected in response.json()["error"]["message"]
