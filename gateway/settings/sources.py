"""Fills the settings from flags, variables and .env files, and says what it ignored."""

import dataclasses
import difflib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, TypeVar

from gateway.errors import YardError
from gateway.settings import http_backends, localai, lost_keys, values
from gateway.settings.env_file import Value, read_env_file
from gateway.settings.table import Row, Settings

T = TypeVar("T")

PREFIXES: Final = ("LLAMAYARD_", "LOCALAI_", "")
ENV_FILES: Final = (".env", "localai.env")
ROWS: Final[dict[str, Row]] = {field.name: field.metadata["row"] for field in dataclasses.fields(Settings)}
NAMES: Final = {name for row in ROWS.values() for name in (row.name, *row.aliases)} | localai.NAMES
# Left unset by mistake, these would let more callers in.
_RESTRICTIONS: Final = (
    "API_KEY",
    "ADMIN_KEY",
    "CORS_ALLOW_ORIGINS",
    "ALLOWED_HOSTS",
    "DISABLE_GALLERY_ENDPOINT",
)
_NEVER_QUOTED: Final = (values.keys, http_backends.keys, http_backends.targets)
# What the files have added to os.environ, which a later load must not take for the user's own variables.
_exported: Final[dict[str, str]] = {}


def flag_of(name: str) -> str:
    return "--" + name.lower().replace("_", "-")


def user_file(variables: Mapping[str, str]) -> Path | None:
    """The .env file that is read in every working directory."""
    folder = variables.get("XDG_CONFIG_HOME") or (variables.get("HOME") and f"{variables['HOME']}/.config")
    return Path(folder, "llamayard/.env") if folder else None


@dataclass(frozen=True)
class Fault:
    """Something that stops a server from starting."""

    error: YardError
    # The settings that it spoils, if it may be another program's. None if it is certainly meant for us.
    spoils: frozenset[str] | None = None


class Sources:
    """Looks a name up in the flags, then the environment, then the files. An empty value is unset.

    A bad value is passed over and added to `faults`.
    """

    def __init__(self, flags: Mapping[str, str], variables: Mapping[str, str], folder: Path) -> None:
        self._flags = flags
        self.faults: list[Fault] = []
        self.notes: list[str] = []
        # The settings for which a value was found.
        self.given: set[str] = set()
        environment = {name: Value(text) for name, text in variables.items()}
        paths = {file: folder / file for file in ENV_FILES}
        if (own := user_file(variables)) and own not in paths.values():
            paths[str(own)] = own
        files: dict[str, dict[str, Value]] = {}
        self.in_files: dict[str, Value] = {}
        for label, path in reversed(paths.items()):
            found = self._read(path, self.in_files | environment)
            files = {f" in {label}": found} | files
            self.in_files |= found
        self._layers = {"": environment} | files

    def _read(self, path: Path, outside: Mapping[str, Value]) -> dict[str, Value]:
        try:
            file = read_env_file(path, outside)
        except YardError as error:
            self.faults.append(Fault(error))
            return {}
        for line, statement in file.unreadable.items() if file else ():
            cause = f"{path}, line {line} is not NAME=value"
            refusal = YardError("invalid_request", cause, "Check its quotes, or start it with # to skip it")
            words = re.findall(r"\w+", statement.upper())
            is_ours = any(map(_prefix_of, words))
            self.faults.append(Fault(refusal, None if is_ours else frozenset(NAMES.intersection(words))))
        return file.values if file else {}

    def get(self, parse: Callable[[str], T], *names: str) -> T | None:
        candidates = [(flag_of(name), Value(self._flags.get(name, "")), False) for name in names]
        for where, layer in self._layers.items():
            for prefix in PREFIXES:
                variables = (prefix + name for name in names if prefix + name in layer)
                candidates += [(variable + where, layer[variable], not prefix) for variable in variables]
        for origin, value, is_bare in candidates:
            try:
                if (parsed := self._parse(parse, names[0], origin, value)) is not None:
                    self.given.add(names[0])
                    return parsed
            except YardError as error:
                self.faults.append(Fault(error, frozenset(names) if is_bare else None))
        return None

    def _parse(self, parse: Callable[[str], T], name: str, origin: str, value: Value) -> T | None:
        text = value.text.strip()
        if value.flaw and (text or name in _RESTRICTIONS):
            remedy = (
                "Set the variable, or write the value out; put it in single quotes if its $ is plain text"
            )
            raise YardError("invalid_request", f"{origin} {value.flaw}", remedy)
        if value.flaw:
            self.notes.append(f"{origin} is ignored: it {value.flaw}")
        try:
            return parse(text) if text else None
        except ValueError as error:
            shown = "not valid" if parse in _NEVER_QUOTED else repr(text[:80])
            cause = f"{origin} is {shown}: {error}"
            raise YardError("invalid_request", cause, "Correct it or leave it out") from None

    def look_for_lost_key(self, row: Row) -> None:
        """Add a fault for each sign that this key, which has no value, was meant to have one."""
        if any(row.name in str(fault.error) for fault in self.faults):
            return
        # An empty flag or variable means no key, and people rely on that, as in Compose's ${API_KEY:-}.
        blank = [flag_of(row.name)] if row.name in self._flags else []
        spellings = [prefix + name for prefix in PREFIXES for name in (row.name, *row.aliases)]
        for where, layer in self._layers.items():
            for sign in lost_keys.signs(row.name, spellings, layer, where):
                if isinstance(sign, str):
                    self.notes.append(sign)
                else:
                    self.faults.append(Fault(sign, frozenset()))
            blank += [name + where for name in spellings if name in layer]
        self.notes += [f"{origin} is blank, so the server does not ask for that key" for origin in blank]

    def unknown_variables(self) -> list[str]:
        """A note for each variable that has one of our prefixes but names no setting."""
        notes = []
        for where, layer in self._layers.items():
            for variable in layer:
                if (prefix := _prefix_of(variable)) and (name := variable.removeprefix(prefix)) not in NAMES:
                    near = difflib.get_close_matches(name, NAMES, n=1, cutoff=0.8)
                    hint = f"; did you mean {prefix}{near[0]}?" if near else ""
                    notes.append(f"{variable}{where} is ignored: there is no such setting{hint}")
        return notes


def _prefix_of(variable: str) -> str:
    return next(prefix for prefix in PREFIXES if variable.startswith(prefix))


def refuse(fault: Fault) -> None:
    raise fault.error


def read(sources: Sources, on_fault: Callable[[Fault], None] = refuse) -> tuple[Settings, list[str]]:
    """The settings, and notes on whatever was given but has no effect."""
    found: dict[str, Any] = {}
    for field, row in ROWS.items():
        if (value := sources.get(row.parse, row.name, *row.aliases)) is not None:
            found[field] = value
        elif row.parse is values.keys:
            sources.look_for_lost_key(row)
    for name, translate in localai.SWITCHES.items():
        found = (sources.get(translate, name) or {}) | found
    if sources.get(values.boolean, "WATCHDOG_IDLE") is False and sources.get(str, "KEEP_ALIVE") is None:
        # LocalAI ignores the timeout while its watchdog is off.
        found["keep_alive_s"] = float("inf")
    if "upload_limit_bytes" in found:
        found.setdefault("audio_upload_limit_bytes", found["upload_limit_bytes"])
    notes = [f"{name} is ignored: {why}" for name, why in localai.RETIRED.items() if sources.get(str, name)]
    if "cors_allow_origins" in found and not found.get("cors"):
        notes.append("CORS_ALLOW_ORIGINS is ignored: set CORS=true as well")
    for name, field in (("API_KEY", "api_keys"), ("ADMIN_KEY", "admin_keys")):
        if any(re.search("[ ;]", key) for key in found.get(field, ())):
            notes.append(f"A key in {name} holds a space or a semicolon; only a comma separates keys")
    http_names = found.get("external_http_backends", {}).keys()
    if found.get("external_http_keys", {}).keys() - http_names:
        notes.append("A key in EXTERNAL_HTTP_KEYS is ignored: its name is not in EXTERNAL_HTTP_BACKENDS")
    for name in sorted(
        http_names & {*found.get("python_backends", ()), *found.get("external_grpc_backends", ())}
    ):
        notes.append(f"{name} in EXTERNAL_HTTP_BACKENDS is ignored: a Python or gRPC backend has that name")
    for fault in {str(fault.error): fault for fault in sources.faults}.values():
        on_fault(fault)
    return Settings(**found), [*notes, *dict.fromkeys(sources.notes), *sources.unknown_variables()]


def own_variables() -> dict[str, str]:
    """The environment as the user gave it."""
    return {name: text for name, text in os.environ.items() if _exported.get(name) != text}


def of_this_process(flags: Mapping[str, str]) -> Sources:
    """The flags, the environment as the user gave it, and the files as they are now."""
    # A service may start without HOME.
    return Sources(flags, {"HOME": os.path.expanduser("~")} | own_variables(), Path.cwd())


def export(sources: Sources) -> None:
    """Add the files' variables that are not settings, such as HF_TOKEN, to the environment."""
    # As bytes, since the locale's encoding may lack some of a value's characters.
    wanted = {
        os.fsdecode(name.encode()): os.fsdecode(value.text.encode())
        for name, value in sources.in_files.items()
        if name.removeprefix(_prefix_of(name)) not in NAMES
        and "=" not in name
        and (value.text or value.is_placeholder)
    }
    ours = {name for name, text in _exported.items() if os.environ.get(name) == text}
    _exported.clear()
    _exported.update({name: text for name, text in wanted.items() if name in ours or name not in os.environ})
    os.environ.update(_exported)
    for name in ours - _exported.keys():
        del os.environ[name]


def load(flags: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """Read a server's settings, or raise YardError and change nothing. A later call sees edited files."""
    sources = of_this_process(flags)
    loaded = read(sources)
    export(sources)
    return loaded
