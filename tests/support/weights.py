"""Real small models, pulled once into a cache that outlives the test run."""

import hashlib
import os
import shutil
from pathlib import Path

from filelock import FileLock

from tests.support import needs
from tests.support.server import llamayard

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llamayard-tests"


def pulled(ref, *flags):
    """The models folder that `llamayard pull REF FLAGS` fills. Do not write to it."""
    needs.MODEL.claim()
    label = hashlib.sha256(repr((ref, flags)).encode()).hexdigest()[:8]
    folder = CACHE / "models" / f"{ref.rpartition('/')[2]}-{label}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not any(folder.glob("*.yaml")):
            result = llamayard("pull", ref, *flags, "--models-path", folder, cwd=CACHE, timeout_s=1200)
            assert result.returncode == 0, result.stdout + result.stderr
    return folder


def install(server, ref, *flags):
    """Give a server a pulled model: copies of its configs, and links to the rest."""
    for file in pulled(ref, *flags).iterdir():
        if file.suffix == ".yaml":
            shutil.copy(file, server.models)
        elif not file.name.startswith("."):
            (server.models / file.name).symlink_to(file)
