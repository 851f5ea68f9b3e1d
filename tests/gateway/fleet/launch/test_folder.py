import subprocess
import sys
import tempfile
from pathlib import Path

from gateway.fleet.launch.folder import WorkerFolder, remove_abandoned

DIE_WITH_A_FOLDER = "from gateway.fleet.launch.folder import WorkerFolder; print(WorkerFolder().path)"


def test_only_a_folder_whose_owner_has_died_is_removed(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        monkeypatch.setenv("TMPDIR", parent)
        monkeypatch.setattr(tempfile, "tempdir", parent)
        left = subprocess.check_output([sys.executable, "-c", DIE_WITH_A_FOLDER], text=True).strip()
        held, stranger = WorkerFolder(), Path(tempfile.mkdtemp(prefix="llamayard-"))
        assert Path(left).is_dir()

        remove_abandoned()

        assert set(Path(parent).iterdir()) == {held.path, stranger}
        held.remove()
