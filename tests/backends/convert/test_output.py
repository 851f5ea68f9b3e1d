import subprocess
import sys

import pytest

from backends.convert.output import atomically


def test_an_interrupted_write_keeps_the_earlier_file(tmp_path):
    (path := tmp_path / "a.gguf").write_text("earlier")
    with pytest.raises(KeyboardInterrupt), atomically(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_the_draft_of_a_killed_run_is_removed_and_a_live_one_is_not(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        pass
    for pid in (ended.pid, 1):
        (tmp_path / f".a[1].gguf.{pid}.draft").touch()
    with atomically(tmp_path / "a[1].gguf") as draft:
        draft.write_text("whole")
    assert sorted(file.name for file in tmp_path.iterdir()) == [".a[1].gguf.1.draft", "a[1].gguf"]
