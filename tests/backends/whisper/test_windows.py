import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.whisper.windows import SAMPLE_RATE, windows
from tests.support.audio import tone

LOUD = tone(70) + 0.5


def silence(seconds):
    return np.zeros(round(seconds * SAMPLE_RATE), np.float32)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.booleans(), st.integers(10, 70_000)), max_size=5), st.integers(1, 40))
def test_windows_cover_the_recording_and_lose_no_sound(stretches, block_count):
    parts = [LOUD[: ms * 16] if loud else silence(ms / 1000) for loud, ms in stretches]
    recording = np.concatenate([silence(0), *parts])
    found = list(windows(np.array_split(recording, block_count)))
    edges = [0, *(window.end_s for window in found)]
    assert [window.start_s for window in found] == edges[:-1]
    assert edges[-1] == recording.size / SAMPLE_RATE
    assert all(0 < window.end_s - window.start_s < 30.001 for window in found)
    assert sum(np.count_nonzero(window.samples) for window in found) == np.count_nonzero(recording)


def test_a_cut_falls_in_the_pause():
    first, _ = windows([tone(25), silence(0.4), tone(20)])
    assert 25 < first.end_s < 25.4


def test_only_one_window_is_read_ahead():
    blocks = iter([tone(1)] * 3600)
    next(windows(blocks))
    assert len(list(blocks)) == 3600 - 31
