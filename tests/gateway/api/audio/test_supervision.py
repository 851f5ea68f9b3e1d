import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support import audio, weights
from tests.support.server import wait_for

ENDLESS = {"input": "The river runs down to the sea.\n\n" * 3000}


def transcribe(server, model, data):
    return server.http.post("/v1/audio/transcriptions", data={"model": model}, files={"file": data})


def test_a_crash_during_a_transcription_is_reported_and_a_new_worker_serves(server):
    server.add_model("fragile", server.models / "whisper-tiny.bin")
    assert server.workers("fragile") == []
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(
            transcribe, server, "fragile", audio.encode(audio.tone(1), 16_000, "adts", "aac") * 900
        )
        wait_for(lambda: [each for each in server.get("/admin/requests") if each["phase"] == "transcribing"])
        os.kill(server.workers("fragile")[0]["pid"], signal.SIGSEGV)
        error = pending.result().json()["error"]
    report = server.get("/admin/crashes")[0]
    assert (error["code"], report["signal"], report["backend"]) == ("worker_crashed", "SIGSEGV", "whisper")
    assert report["id"] in error["message"]
    assert transcribe(server, "fragile", audio.encode(audio.tone(1) * 0, 16_000)).status_code == 200


def test_a_crash_during_speech_never_looks_like_a_whole_file(server):
    server.add_model("hoarse", server.models / "piper-ljspeech.onnx")
    with server.http.stream("POST", "/tts", json={"model": "hoarse", **ENDLESS}) as response:
        os.kill(server.workers("hoarse")[0]["pid"], signal.SIGKILL)
        with pytest.raises(httpx.TransportError):
            response.read()
    assert server.get("/admin/crashes")[0]["model"] == "hoarse"
    assert server.http.post("/tts", json={"model": "hoarse", "input": "Hi"}).status_code == 200


def test_a_missing_extra_gives_the_command_that_installs_it(serve, tmp_path):
    hidden = dict.fromkeys(["av", "piper", "pywhispercpp", "stable_diffusion_cpp"])
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update({hidden})")
    server = serve(PYTHONPATH=tmp_path)
    weights.install(server, "whisper-tiny")
    weights.install(server, "piper-ljspeech")
    server.add_model("painter", backend="stablediffusion", parameters={"model": "painter.safetensors"})
    responses = {
        "audio": transcribe(server, "whisper-tiny", b"RIFF"),
        "speech": server.http.post("/tts", json={"model": "piper-ljspeech", "input": "Hi"}),
        "image": server.http.post("/v1/images/generations", json={"model": "painter", "prompt": "a llama"}),
    }
    for extra, response in responses.items():
        assert response.status_code == 503
        assert f'pipx install --force ".[{extra}]"' in response.json()["error"]["message"]


def test_a_job_that_a_model_cannot_do_is_refused_with_those_that_it_can(server):
    responses = {
        "transcription": server.chat("whisper-tiny"),
        "speech": server.http.post("/v1/images/generations", json={"model": "steady", "prompt": "a llama"}),
    }
    for ability, response in responses.items():
        assert response.status_code == 400
        assert f"it can do: {ability}" in response.json()["error"]["message"]
