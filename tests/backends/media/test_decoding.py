import io
import wave

import numpy as np
import pytest

from backends.errors import WorkerError
from backends.media.decoding import Recording
from tests.support.audio import encode, tone

RATE = 16_000


def decode(data):
    return np.concatenate(list(Recording(io.BytesIO(data)).blocks(RATE)))


@pytest.mark.parametrize("layout", ["mono", "stereo"])
@pytest.mark.parametrize(
    ("container", "codec", "rates"),
    [
        ("wav", "pcm_u8", [4000, 11_025]),
        ("wav", "pcm_mulaw", [8000]),
        ("wav", "pcm_f32le", [12_345, 192_000]),
        ("mp3", "libmp3lame", [8000, 22_050, 48_000]),
        ("ipod", "aac", [8000, 44_100, 96_000]),
        ("ipod", "alac", [44_100]),
        ("ogg", "libopus", [8000, 48_000]),
        ("ogg", "flac", [32_000]),
        ("webm", "libopus", [16_000]),
        ("flac", "flac", [88_200]),
    ],
)
def test_length_and_pitch_survive_any_container_and_rate(container, codec, rates, layout):
    for rate in rates:
        samples = decode(encode(tone(2), RATE, container, codec, rate, layout))
        assert samples.size / RATE == pytest.approx(2, abs=0.15)
        assert np.abs(np.fft.rfft(samples[:RATE])).argmax() == 440


@pytest.mark.parametrize("channels", [3, 6, 8])
def test_channels_with_no_stated_layout_are_mixed(channels):
    file = io.BytesIO()
    with wave.open(file, "wb") as recording:
        recording.setparams((channels, 2, RATE, 0, "NONE", ""))
        recording.writeframes((np.repeat(tone(1), channels) * 32_767).astype("<i2").tobytes())
    samples = decode(file.getvalue())
    assert np.corrcoef(samples, tone(1))[0, 1] > 0.99


def test_joined_files_may_change_their_rate():
    joined = b"".join(encode(tone(2), RATE, "adts", "aac", rate) for rate in (16_000, 44_100))
    assert decode(joined).size / RATE == pytest.approx(4, abs=0.3)


def test_a_file_that_was_cut_off_gives_what_it_has():
    whole = encode(tone(4), RATE)
    assert decode(whole[: len(whole) // 2]).size / RATE == pytest.approx(2, abs=0.01)


def test_a_playlist_does_not_open_the_files_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(encode(tone(1), RATE))
    with pytest.raises(WorkerError, match="not audio"):
        decode(b"ffconcat version 1.0\nfile other.wav\n")


def test_a_rate_that_holds_no_speech_is_refused():
    with pytest.raises(WorkerError, match="only 2 Hz"):
        decode(encode(tone(1), 2))
