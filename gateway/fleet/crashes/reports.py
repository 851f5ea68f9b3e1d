"""Crash reports on disk: one JSON file each, the newest hundred."""

import json
import logging
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from gateway.files import write_atomically

VERSION = 1
MAX_REPORTS = 100
_REQUIRED = frozenset({"id", "time", "model", "signal", "phase", "cause", "remedy", "log_tail", "stack"})

Report = dict[str, Any]

log = logging.getLogger(__name__)


def new_report_id() -> str:
    return f"crash-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"


def read_reports(state_path: Path) -> list[Report]:
    """Newest first. A damaged file, or one of a later version, is skipped."""
    reports = []
    for path in _files(state_path):
        with suppress(OSError, ValueError, TypeError, KeyError):
            report = json.loads(path.read_bytes())
            if (
                report["version"] == VERSION
                and report.keys() >= _REQUIRED
                and isinstance(report["time"], str)
            ):
                reports.append(report)
    return sorted(reports, key=lambda report: report["time"], reverse=True)[:MAX_REPORTS]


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
    except OSError:
        return []
