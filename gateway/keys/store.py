"""The named keys on disk. The file holds the hash of each key, and never the key."""

import hashlib
import json
import re
import secrets
import time
import unicodedata
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Final

from gateway.errors import YardError
from gateway.keys import database
from gateway.keys.caller import Limits

FILE_NAME: Final = "keys.sqlite3"
MAX_KEYS: Final = 1000
MAX_PATTERNS: Final = 64
MAX_PATTERN_CHARS: Final = 256
MAX_LIMIT: Final = 10**15

_NAME: Final = re.compile(r"\w[\w.@+-]{0,63}")
_SECRET: Final = re.compile(r"lyd-[0-9a-f]{64}")
# The usage has these names for the keys in the settings.
_RESERVED: Final = ("API_KEY", "ADMIN_KEY")
_SCHEMA: Final = """CREATE TABLE IF NOT EXISTS keys (
    name TEXT PRIMARY KEY, sha256 TEXT NOT NULL, created_at REAL NOT NULL, admin INTEGER NOT NULL,
    models TEXT NOT NULL, tokens_per_day INTEGER, max_parallel INTEGER)"""


def digest(secret: bytes) -> str:
    """A named key has 256 random bits, so a salt or a slow hash would add nothing."""
    return hashlib.sha256(secret).hexdigest()


def new_secret() -> str:
    return f"lyd-{secrets.token_hex(32)}"


def without_secrets(text: str) -> str:
    """For text in which someone may have put a key where its name belongs."""
    return _SECRET.sub("lyd-...", text)


@dataclass(frozen=True)
class NamedKey:
    name: str
    sha256: str
    created_at: float
    admin: bool
    limits: Limits

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "admin": self.admin, **asdict(self.limits), "created_at": self.created_at}


class KeyStore:
    """Every method may wait for the disk. The file exists once a named key has."""

    def __init__(self, state_path: Path) -> None:
        self.path = state_path / FILE_NAME

    def has_had_keys(self) -> bool:
        return database.exists(self.path)

    def read(self) -> list[NamedKey]:
        if not self.has_had_keys():
            return []
        with database.transaction(self.path, _SCHEMA) as connection:
            rows = connection.execute("SELECT * FROM keys ORDER BY name").fetchall()
        return [
            NamedKey(name, sha256, created_at, bool(admin), Limits(tuple(json.loads(models)), *numbers))
            for name, sha256, created_at, admin, models, *numbers in rows
        ]

    def add(self, name: str, admin: bool, limits: Limits) -> tuple[NamedKey, str]:
        """Return the new key's record and its secret, which cannot be had again."""
        name, secret = unicodedata.normalize("NFC", name), new_secret()
        _check(name, limits)
        key = NamedKey(name, digest(secret.encode()), time.time(), admin, limits)
        row = (name, key.sha256, key.created_at, admin, json.dumps(limits.models))
        with database.transaction(self.path, _SCHEMA) as connection:
            insert = "INSERT OR IGNORE INTO keys VALUES (?, ?, ?, ?, ?, ?, ?)"
            if not connection.execute(insert, (*row, limits.tokens_per_day, limits.max_parallel)).rowcount:
                cause, remedy = f"There is a key named {name!r} already", "Choose another name, or remove it"
                raise YardError("conflict", cause, remedy, param="name", retryable=False)
            if connection.execute("SELECT count(*) FROM keys").fetchone()[0] > MAX_KEYS:
                raise YardError("invalid_request", f"There are {MAX_KEYS:,} keys already", "Remove one first")
        return key, secret

    def remove(self, name: str) -> None:
        name = unicodedata.normalize("NFC", name)
        if _NAME.fullmatch(name) and self.has_had_keys():
            with database.transaction(self.path, _SCHEMA) as connection:
                if connection.execute("DELETE FROM keys WHERE name = ?", (name,)).rowcount:
                    return
        cause = f"There is no key named {without_secrets(name)[:100]!r}"
        raise YardError("not_found", cause, "Give its name, as `llamayard keys ls` lists it")


def _check(name: str, limits: Limits) -> None:
    def refuse(param: str, cause: str, remedy: str) -> YardError:
        return YardError("invalid_request", cause, remedy, param=param)

    if not _NAME.fullmatch(name) or name in _RESERVED:
        remedy = "Use up to 64 letters, digits and the signs . _ @ + -, and neither API_KEY nor ADMIN_KEY"
        raise refuse("name", f"{without_secrets(name)[:100]!r} cannot be the name of a key", remedy)
    if len(limits.models) > MAX_PATTERNS:
        raise refuse("models", f"models has more than {MAX_PATTERNS} patterns", "Use * to join some")
    for pattern in limits.models:
        if not (pattern.strip() and pattern.isprintable() and len(pattern) <= MAX_PATTERN_CHARS):
            remedy = f"Give a name or a pattern such as 'qwen*', of at most {MAX_PATTERN_CHARS} characters"
            raise refuse("models", f"models has the pattern {pattern[:100]!r}", remedy)
    for param, number in (("tokens_per_day", limits.tokens_per_day), ("max_parallel", limits.max_parallel)):
        if number is not None and not 0 < number <= MAX_LIMIT:
            raise refuse(param, f"{param} must be from 1 to {MAX_LIMIT:,}", "Leave it out for no limit")
