"""The optional CPU paths that crashes have switched off, for each build and CPU, kept in one JSON file."""

import json
import logging
import threading
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from gateway.files import write_atomically
from gateway.fleet.fallback.optional_paths import PATHS

VERSION = 1
FILE_NAME = "fallbacks.json"
# Beyond this number the oldest are dropped, since their builds are probably gone.
MAX_FALLBACKS = 100

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fallback:
    """One path that is off, and the crash that is the reason."""

    name: str
    build_id: str
    node: str
    model: str
    signal: str
    report_id: str

    @property
    def cause(self) -> str:
        return (
            f"{PATHS[self.name].title.capitalize()} is off for this build and CPU, since the worker of "
            f"{self.model!r} died of {self.signal} while using it ({self.report_id})"
        )


class Fallbacks:
    """The file is read at each use, so deleting it takes effect at the next load. Safe in any thread."""

    def __init__(self, state_path: Path) -> None:
        self.file = state_path / FILE_NAME
        # This holds the fallbacks while the file cannot be written.
        self._unsaved: list[Fallback] | None = None
        self._lock = threading.Lock()

    def read(self) -> list[Fallback]:
        """A damaged file, or one of a later version, counts as empty. At worst a crash happens again."""
        if self._unsaved is not None:
            return self._unsaved
        try:
            stored = json.loads(self.file.read_bytes())
            found = [Fallback(**each) for each in stored["disabled"]] if stored["version"] == VERSION else []
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            return []
        valid = [each for each in found if all(isinstance(value, str) for value in vars(each).values())]
        return [each for each in valid if each.name in PATHS]

    def add(self, fallbacks: Iterable[Fallback]) -> None:
        """A path that is already off for a build keeps its first record."""
        with self._lock:
            known = self.read()
            taken = {(each.name, each.build_id) for each in known}
            if new := [each for each in fallbacks if (each.name, each.build_id) not in taken]:
                self._write([*known, *new][-MAX_FALLBACKS:])

    def withdraw(self, model: str, signal: str, names: Iterable[str]) -> list[Fallback]:
        """The same crash happened with these paths off, so turn them on again, on every node."""
        with self._lock:
            known, crashes = self.read(), {(model, signal, name) for name in names}
            withdrawn = [each for each in known if (each.model, each.signal, each.name) in crashes]
            if withdrawn:
                self._write([each for each in known if each not in withdrawn])
            return withdrawn

    def _write(self, fallbacks: list[Fallback]) -> None:
        stored = {"version": VERSION, "disabled": [asdict(each) for each in fallbacks]}
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.file, json.dumps(stored, indent=1).encode())
            self._unsaved = None
        except OSError as error:
            self._unsaved = fallbacks
            log.warning("%s was not stored, so a restart forgets it: %s. Check STATE_PATH.", FILE_NAME, error)
