"""Fills the settings from flags, variables and .env files, and says what it ignored."""

import dataclasses
import difflib
import io
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Final, TypeVar

from dotenv import dotenv_values
from dotenv.parser import parse_stream

from gateway.errors import YardError
from gateway.files import decode_text
from gateway.settings import localai, values
from gateway.settings.table import Row, Settings

T = TypeVar("T")

PREFIXES: Final = ("LLAMAYARD_", "LOCALAI_", "")
ENV_FILES: Final = (".env", "localai.env")
ROWS: Final[dict[str, Row]] = {field.name: field.metadata["row"] for field in dataclasses.fields(Settings)}
NAMES: Final = {name for row in ROWS.values() for name in (row.name, *row.aliases)} | localai.NAMES


def flag_of(name: str) -> str:
    return "--" + name.lower().replace("_", "-")


class Sources:
    """Looks a name up in the flags, then the environment, then the files. An empty value is unset."""

    def __init__(self, flags: Mapping[str, str], variables: Mapping[str, str], folder: Path) -> None:
        self._flags = flags
        self.files = {file: _read_env_file(folder / file) for file in ENV_FILES if (folder / file).is_file()}
        self._layers = {"": variables} | {f" in {file}": found for file, found in self.files.items()}

    def get(self, parse: Callable[[str], T], *names: str) -> T | None:
        candidates = [(flag_of(name), self._flags.get(name)) for name in names]
        for where, layer in self._layers.items():
            variables = (prefix + name for prefix in PREFIXES for name in names)
            candidates += [(variable + where, layer.get(variable)) for variable in variables]
        for origin, text in candidates:
            if text and text.strip():
                try:
                    return parse(text.strip())
                except ValueError as error:
                    cause = f"{origin} is {text[:80]!r}: {error}"
                    raise YardError("invalid_request", cause, "Correct it or leave it out") from None
        return None

    def unknown_variables(self) -> list[str]:
        """A note for each variable that has one of our prefixes but names no setting."""
        notes = []
        for where, layer in self._layers.items():
            for variable in layer:
                prefix = next(prefix for prefix in PREFIXES if variable.startswith(prefix))
                if prefix and (name := variable.removeprefix(prefix)) not in NAMES:
                    near = difflib.get_close_matches(name, NAMES, n=1, cutoff=0.8)
                    hint = f"; did you mean {prefix}{near[0]}?" if near else ""
                    notes.append(f"{variable}{where} is ignored: there is no such setting{hint}")
        return notes


def _read_env_file(path: Path) -> dict[str, str]:
    try:
        text = decode_text(path.read_bytes())
    except OSError as error:
        cause = f"{path} cannot be read ({error.strerror})"
        raise YardError("invalid_request", cause, "Check its permissions") from None
    if "\0" in text:
        raise YardError("invalid_request", f"{path} is not text", "Save the file as UTF-8")
    # LocalAI and Compose also read `NAME: value`.
    text = re.sub(r"(?m)^([ \t]*[A-Z][A-Z0-9_]*)[ \t]*:", r"\1=", text)
    # dotenv would skip such a line, and it may be the one that sets API_KEY.
    for binding in parse_stream(io.StringIO(text)):
        if binding.error:
            statement = binding.original.string
            line = binding.original.line + statement[: -len(statement.lstrip())].count("\n")
            cause = f"{path}, line {line} is not NAME=value"
            raise YardError("invalid_request", cause, "Check its quotes, or start it with # to skip it")
    found = dotenv_values(stream=io.StringIO(text))
    return {name.upper(): value for name, value in found.items() if value is not None}


def read(sources: Sources) -> tuple[Settings, list[str]]:
    """The settings, and notes on whatever was given but has no effect."""
    found: dict[str, Any] = {}
    for field, row in ROWS.items():
        if (value := sources.get(row.parse, row.name, *row.aliases)) is not None:
            found[field] = value
    for name, translate in localai.SWITCHES.items():
        found = (sources.get(translate, name) or {}) | found
    if sources.get(values.boolean, "WATCHDOG_IDLE") is False and sources.get(str, "KEEP_ALIVE") is None:
        # LocalAI ignores the timeout while its watchdog is off.
        found["keep_alive_s"] = float("inf")
    notes = [f"{name} is ignored: {why}" for name, why in localai.RETIRED.items() if sources.get(str, name)]
    if "cors_allow_origins" in found and not found.get("cors"):
        notes.append("CORS_ALLOW_ORIGINS is ignored: set CORS=true as well")
    return Settings(**found), notes + sources.unknown_variables()


def load(flags: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """Read this process's settings. The files' other variables, such as HF_TOKEN, join the environment."""
    sources = Sources(flags, dict(os.environ), Path.cwd())
    for found in sources.files.values():
        for name, value in found.items():
            # As bytes, since the locale's encoding may lack some of the value's characters.
            os.environb.setdefault(name.encode(), value.encode())
    return read(sources)
