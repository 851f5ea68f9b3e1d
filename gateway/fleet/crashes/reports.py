"""Crash reports on disk: one JSON file each, the newest hundred."""

import json
import logging
import secrets
import time
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from backends.surrogates import without_lone_surrogates
from gateway.errors import is_out_of_descriptors
from gateway.files import write_atomically

VERSION = 1
MAX_REPORTS = 100
MAX_REPORT_BYTES = 4 * 1024**2
_REQUIRED = frozenset({"id", "time", "model", "signal", "phase", "cause", "remedy", "log_tail", "stack"})
_NULLABLE = frozenset({"signal", "log_tail", "stack"})

Report = dict[str, Any]

log = logging.getLogger(__name__)


def new_report_id() -> str:
    return f"crash-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"


def read_reports(state_path: Path) -> list[Report]:
    """Newest first. A damaged file, or one of a later version, is skipped."""
    reports = []
    for path in _files(state_path):
        try:
            # Opening a pipe would block for ever.
            if path.is_file() and path.stat().st_size <= MAX_REPORT_BYTES:
                reports.append(_parse(path.read_bytes()))
        except (OSError, ValueError) as error:
            if is_out_of_descriptors(error):
                raise
            log.warning("The crash report %s is left out: %s", path, error)
    return sorted(reports, key=lambda report: report["time"], reverse=True)[:MAX_REPORTS]


def _parse(data: bytes) -> Report:
    """Raises ValueError unless the list, the command and the dashboard can all show it."""
    report = from_json(without_lone_surrogates(data))
    if not isinstance(report, dict) or report.get("version") != VERSION or not report.keys() >= _REQUIRED:
        raise ValueError(f"it is not a report of version {VERSION}")
    if not all(isinstance(report[name], str | None if name in _NULLABLE else str) for name in _REQUIRED):
        raise ValueError("one of its fields is not text")
    # A number may be NaN, or too large for a float.
    json.dumps(report, allow_nan=False)
    return report


def as_stored(report: Report) -> Report:
    """The report as it would be read back, which is valid text even if it names a path that is not."""
    stored: Report = from_json(without_lone_surrogates(json.dumps(report).encode()))
    return stored


def write_report(state_path: Path, report: Report) -> None:
    """If the disk is full or read-only, the report is not stored, but the client still gets its answer."""
    folder = state_path / "crashes"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(folder / f"{report['id']}.json", json.dumps(report, indent=1).encode(), 0o600)
        for path in _files(state_path)[:-MAX_REPORTS]:
            path.unlink(missing_ok=True)
    except OSError as error:
        log.warning("Crash report %s was not stored: %s. Check STATE_PATH.", report["id"], error)


def _files(state_path: Path) -> list[Path]:
    try:
        return sorted((state_path / "crashes").glob("crash-*.json"))
    except OSError as error:
        if is_out_of_descriptors(error):
            raise
        return []
