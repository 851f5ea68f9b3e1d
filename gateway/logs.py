"""The log's two forms: lines for people, and JSON for machines."""

import json
import logging
import re
from datetime import UTC, datetime
from typing import Any

from gateway.settings import Settings

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_PLAIN_VALUE = re.compile(r"[\w./:@+-]+")


def printable(text: str) -> str:
    """Escape control characters, so that untrusted text cannot forge a log line or control a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    return getattr(record, "fields", {})


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        words = [self.formatTime(record, "%Y-%m-%d %H:%M:%S"), f"{record.levelname:7}", record.getMessage()]
        for name, value in _fields(record).items():
            plain = _PLAIN_VALUE.fullmatch(str(value))
            words.append(f"{name}={value if plain else json.dumps(value, ensure_ascii=False)}")
        line = printable(" ".join(words))
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            entry["stack"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if settings.log_json else TextFormatter())
    # No line shows a record's thread or process, so they need not be looked up for each request.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    # Libraries stay at warnings: httpx would log every URL, with any token in it.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("gateway").setLevel(logging.DEBUG if settings.debug else logging.INFO)
