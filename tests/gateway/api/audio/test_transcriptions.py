import io
import json
import re
import wave

import numpy as np
import pytest
from openai.types.audio import TranscriptionSegment

from tests.support import audio
from tests.support.server import wait_for

SENTENCE = "The weather is nice today, so we will walk to the market."


@pytest.fixture(scope="module")
def speech(server):
    """Samples and their rate."""
    response = server.http.post("/tts", json={"model": "steady", "input": SENTENCE})
    return audio.decode(response.raise_for_status().content)[:2]


@pytest.fixture(scope="module")
def wav(speech):
    return audio.encode(*speech)


def post(server, data, path="/v1/audio/transcriptions", **fields):
    # Naming the language saves the pass that detects it.
    fields = {"model": "whisper-tiny", "language": "en", **fields}
    return server.http.post(path, data=fields, files={"file": ("upload", data)})


def test_a_sentence_spoken_here_comes_back_through_the_official_client(server):
    client = server.openai.audio
    spoken = client.speech.create(model="steady", voice="nova", input=SENTENCE).content
    heard = client.transcriptions.create(
        model="whisper-tiny",
        file=("a.mp3", spoken),
        response_format="verbose_json",
        timestamp_granularities=["word", "segment"],
    )
    assert audio.words(heard.text) == audio.words(SENTENCE)
    assert [audio.words(word.word) for word in heard.words] == [[word] for word in audio.words(SENTENCE)]
    assert heard.language == "english"
    assert 0 <= heard.words[0].start < heard.words[-1].start <= heard.segments[-1].end <= heard.duration < 6
    segment = TranscriptionSegment.model_validate(heard.segments[0].model_dump())
    assert -1 < segment.avg_logprob < 0 < segment.no_speech_prob < 0.2
    assert heard.llamayard["ignored"] == []
    [device] = server.workers("whisper-tiny")[0]["placement"]["devices"]
    assert device["name"] == "CPU"
    assert min(device["weights_bytes"], device["kv_bytes"], device["compute_bytes"]) > 1e6


@pytest.mark.parametrize(
    ("container", "codec", "rate", "layout"),
    [
        ("wav", "pcm_s24le", 96_000, "stereo"),
        ("mp3", "libmp3lame", 22_050, "mono"),
        ("ipod", "aac", 44_100, "stereo"),
        ("ogg", "libopus", 24_000, "mono"),
        ("webm", "libopus", 48_000, "stereo"),
    ],
)
def test_each_container_at_any_rate(server, speech, container, codec, rate, layout):
    answer = post(
        server, audio.encode(*speech, container, codec, rate, layout), response_format="json"
    ).json()
    assert audio.words(answer["text"]) == audio.words(SENTENCE)
    assert "segments" not in answer


def test_subtitles_keep_their_times_across_an_hour(server, speech):
    samples, rate = speech
    sentence, file = (samples * 32_767).astype("<i2").tobytes(), io.BytesIO()
    with wave.open(file, "wb") as recording:
        recording.setparams((1, 2, rate, 0, "NONE", ""))
        recording.writeframes(sentence.ljust(2 * rate * 3605, b"\0") + sentence)
    response = post(server, file.getvalue(), response_format="srt")
    starts = re.findall(r"^(\S+),\d{3} --> ", response.text, re.MULTILINE)
    assert starts[0] == "00:00:00"
    assert "01:00:04" <= starts[-1] <= "01:00:08"
    assert not list((server.folder / "tmp").glob("llamayard-upload-*"))
    assert audio.words(response.text) == audio.words(SENTENCE) * 2
    assert json.loads(response.headers["x-llamayard"])["decode_ms"] > 0


def test_silence_gives_no_invented_words_and_unused_fields_are_reported(server):
    silence = audio.encode(np.zeros(16_000 * 40), 16_000)
    fields = {"diarize": "true", "timestamp_granularities[]": "word", "prompt": " apple" * 300}
    answer = post(server, silence, **fields).json()
    assert (answer["text"], answer["segments"], answer["usage"]["seconds"]) == ("", [], 40)
    assert sorted(answer["llamayard"]["ignored"]) == ["diarize", "timestamp_granularities"]
    assert answer["llamayard"]["trimmed_tokens"] == 300 - 223
    assert post(server, silence, response_format="vtt").text == "WEBVTT\n\n"


def test_translation_is_english_whatever_language_is_named(server, wav):
    # Told that English speech is German, the model transcribes it into German unless it is translating.
    german = post(server, wav, language="German", response_format="text").text
    answer = post(
        server, wav, "/v1/audio/translations", language="de-AT", response_format="verbose_json"
    ).json()
    assert (answer["task"], answer["language"]) == ("translate", "german")
    assert {"weather", "market"} <= set(audio.words(answer["text"]))
    assert audio.words(german) != audio.words(answer["text"])


def test_a_stream_gives_deltas_and_then_the_whole_text(server, wav):
    events = list(
        server.openai.audio.transcriptions.create(
            model="whisper-tiny", file=("a.wav", wav), language="en", stream=True
        )
    )
    assert "".join(event.delta for event in events[:-1]) == events[-1].text
    assert audio.words(events[-1].text) == audio.words(SENTENCE)
    assert events[-1].llamayard["request_id"]


def test_leaving_cancels_a_long_transcription(server, speech):
    samples, rate = speech
    # A quarter of an hour of speech: joined mp3 files are an mp3 file.
    recording = audio.encode(samples, rate, "mp3", "libmp3lame") * 270
    fields = {"model": "whisper-tiny", "language": "en", "stream": "true"}
    with server.http.stream(
        "POST", "/v1/audio/transcriptions", data=fields, files={"file": recording}
    ) as response:
        assert "transcript.text.delta" in next(line for line in response.iter_lines() if "data:" in line)
        [worker] = server.workers("whisper-tiny")
    wait_for(lambda: not server.get("/admin/requests"))
    answer = post(server, audio.encode(np.zeros(1600), 16_000)).json()
    assert answer["text"] == ""
    assert server.workers("whisper-tiny")[0]["pid"] == worker["pid"]


@pytest.mark.parametrize(
    ("data", "fields", "param"),
    [
        (b"", {}, "file"),
        (b"<html>Not found</html>", {}, "file"),
        (None, {"language": "klingon"}, "language"),
        (None, {"temperature": "hot"}, "temperature"),
        (None, {"response_format": "docx"}, "response_format"),
        (None, {"model": "steady"}, "model"),
    ],
)
def test_bad_fields_are_named(server, wav, data, fields, param):
    response = post(server, wav if data is None else data, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_stream_of_audio_that_fails_in_decoding_is_refused_with_400(server):
    response = post(server, audio.encode(audio.tone(1, 500), 500), stream="true")
    assert response.status_code == 400
    assert "sample rate of only 500 Hz" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "content_type", ["application/json", "multipart/form-data", "multipart/form-data; boundary=x"]
)
def test_a_body_that_is_no_form_says_what_to_send(server, content_type):
    response = server.http.post(
        "/v1/audio/transcriptions", content=b"{}", headers={"content-type": content_type}
    )
    assert response.status_code == 400
    assert "curl -F" in response.json()["error"]["message"]


def test_a_recording_may_be_larger_than_other_requests(serve):
    server, data = serve(), bytes(26 * 1024**2)
    for path in ("/v1/audio/transcriptions", "/v1/audio/translations"):
        # The whole form has been read by the time that the model is looked up.
        assert post(server, data, path).json()["error"]["code"] == "model_not_found"
    assert post(server, data, "/v1/embeddings").status_code == 413
    assert server.http.post("/v1/audio/transcriptions", content=data).status_code == 413


def test_the_upload_limit_applies(serve):
    response = post(serve(UPLOAD_LIMIT=1), bytes(2 * 1024**2))
    assert response.status_code == 413
    assert "UPLOAD_LIMIT" in response.json()["error"]["message"]


@pytest.mark.parametrize("size_bytes", [100_000, 5_000_000])
def test_cut_off_weights_are_explained(server, wav, size_bytes):
    whole = next(server.models.glob("*whisper-tiny*.bin")).read_bytes()
    (server.models / f"cut{size_bytes}.bin").write_bytes(whole[:size_bytes])
    server.add_model(f"cut{size_bytes}", backend="whisper", parameters={"model": f"cut{size_bytes}.bin"})
    response = post(server, wav, model=f"cut{size_bytes}")
    assert (response.status_code, response.json()["error"]["code"]) == (503, "model_load_failed")
    assert f"cut{size_bytes}.bin" in response.json()["error"]["message"]
