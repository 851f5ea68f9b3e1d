"""Parses and merges gallery entries, for `check` and `pull` alike.

An entry of an index, a definition and a request to install all become an Entry.
"""

import functools
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Final, TypeVar

from gateway.catalog import yaml
from gateway.catalog.config import values
from gateway.catalog.config.keys import ENTRY_KEYS, FILES, PROMPT_TEMPLATES
from gateway.catalog.config.parser import normal_key
from gateway.errors import YardError

T = TypeVar("T")

MAX_FILES: Final = 500
# The longest chain of definitions, each named by the `url` of the one before.
MAX_DEFINITIONS: Final = 4
_NUMBER: Final = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]{1,12})?")
_SIZE: Final = re.compile(r"(\d{1,15}(?:\.\d+)?)\s*([kmgt]?)(i?)b?")


@dataclass(frozen=True)
class ListedFile:
    filename: str
    uri: str
    sha256: str = ""
    size_bytes: int = 0


@dataclass(frozen=True)
class Entry:
    """Install records store `digest`, so adding or renaming a field makes every preload run again."""

    name: str = ""
    id: str = ""
    url: str = ""
    variant: str = ""
    # The names of other entries that are other builds of the same model.
    variants: tuple[str, ...] = ()
    config: dict[str, Any] = field(default_factory=dict)
    overrides: dict[str, Any] = field(default_factory=dict)
    files: tuple[ListedFile, ...] = ()
    # Text by name, without `.tmpl`.
    templates: dict[str, str] = field(default_factory=dict)
    # The Hugging Face repository that the weights come from, and their quantisation.
    repository: str = ""
    quantize: str = ""
    size_bytes: int = 0
    # The keys that have no effect in a gallery entry.
    ignored: tuple[str, ...] = ()

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()


def load_document(data: bytes | str, where: str) -> Any:
    try:
        return _plain(yaml.load_located(data, where))
    except YardError as error:
        raise YardError("invalid_request", error.cause, error.remedy) from None


# A search reads the same few keys and definitions for each of thousands of entries.
_normal: Final = functools.lru_cache(maxsize=1024)(normal_key)
_config_in: Final = functools.lru_cache(maxsize=256)(load_document)


def fields_of(item: dict[str, Any]) -> dict[str, Any]:
    return {_normal(key): value for key, value in item.items() if value is not None}


def read_entry(item: Any, where: str, on_error: Callable[[str, str], None] | None = None) -> Entry:
    """Raises YardError naming `where` and the key at fault.

    If `on_error` is given, it is called with each wrong key and the reason, and that key is left out.
    """
    if not isinstance(item, dict):
        raise YardError("invalid_request", f"{where} is not a gallery entry", "Give it an id or a url")
    fields = fields_of(item)

    def read(key: str, parse: Callable[[Any], T]) -> T:
        try:
            return parse(fields.get(key))
        except ValueError as error:
            if on_error is None:
                cause = f"{where}: {key}: {error}"
                raise YardError("invalid_request", cause, "Correct it", param=key) from None
            on_error(key, str(error))
            return parse(None)

    repository, quantize = read("convert", _conversion)
    if isinstance(fields.get("config_file"), str):
        fields["config_file"] = _config_in(fields["config_file"], f"{where}: config_file")
    return Entry(
        name=read("name", _word),
        id=read("id", _word),
        url=read("url", _word),
        variant=read("variant", _word),
        variants=read("variants", _variants),
        config=read("config_file", _mapping),
        overrides=read("overrides", _mapping),
        files=read("files", _files),
        templates={each["name"]: each["content"] for each in read("prompt_templates", PROMPT_TEMPLATES)},
        repository=repository,
        quantize=quantize,
        size_bytes=_size(fields.get("size")),
        ignored=tuple(key for key in fields if key not in ENTRY_KEYS),
    )


def read_definition(document: Any, where: str) -> Entry:
    """What an entry's `url` holds. LocalAI also takes a plain model config there."""
    if isinstance(document, list):
        cause = f"{where} holds a list, as a gallery's index does"
        raise YardError("invalid_request", cause, "Add it to GALLERIES, then name one of its entries")
    if not isinstance(document, dict):
        raise YardError("invalid_request", f"{where} is not a model's definition", "Check the URL")
    fields = fields_of(document)
    if fields.keys() & {"parameters", "backend"} and not fields.keys() & {"config_file", "overrides", "url"}:
        return read_entry({"name": fields.get("name"), "config_file": document}, where)
    return read_entry(document, where)


def without_own_config(entry: Entry) -> Entry:
    """As in LocalAI, an entry's own config_file is ignored when its `url` names a definition."""
    return replace(entry, config={}, ignored=(*entry.ignored, "config_file")) if entry.config else entry


def merged_config(entries: Sequence[Entry], name: str, base: dict[str, Any] | None = None) -> dict[str, Any]:
    """Merge `base`, each config_file, the name, then each entry's overrides. A later value wins.

    The result is empty if no entry configures anything.
    """
    config = base or {}
    for entry in entries:
        config = _merged(config, entry.config)
    if not config and not any(entry.overrides for entry in entries):
        return {}
    # The name goes first in the written file, and replaces the one in a config_file.
    config = _merged(_merged({"name": name}, config), {"name": name})
    for entry in entries:
        config = _merged(config, entry.overrides)
    return config


def merged_files(entries: Sequence[Entry]) -> list[tuple[ListedFile, int]]:
    """Each file with the index of its entry. Of two files with one name, the later wins."""
    named = {file.filename: (file, index) for index, entry in enumerate(entries) for file in entry.files}
    return list(named.values())


def merged_templates(entries: Sequence[Entry]) -> dict[str, str]:
    """Template text by file name."""
    return {f"{name}.tmpl": text for entry in entries for name, text in entry.templates.items()}


def _merged(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    """Mappings merge, and all else is replaced. Line numbers are kept if either side has them."""
    is_located = isinstance(base, yaml.Section) or isinstance(top, yaml.Section)
    result: dict[str, Any] = yaml.Section() if is_located else {}
    spellings = {_normal(key): key for key in base}
    for source in (base, top):
        for spelling, value in source.items():
            key = spelling if source is base else spellings.get(_normal(spelling), spelling)
            below = result.get(key)
            is_nested = isinstance(below, dict) and isinstance(value, dict)
            result[key] = _merged(result[key], value) if is_nested else value
            if isinstance(result, yaml.Section) and isinstance(source, yaml.Section):
                result.lines[key] = source.lines.get(spelling, 0)
                result.text_lines[key] = source.text_lines.get(spelling, 0)
    return result


def _plain(value: Any) -> Any:
    """Numbers and booleans get their types where no spelling is lost, so `name: 3.10` stays whole."""
    if isinstance(value, dict):
        return {key: _plain(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_plain(child) for child in value]
    if value in ("true", "false"):
        return value == "true"
    if value and (match := _NUMBER.fullmatch(value)):
        number = float(value) if match[2] else int(value)
        return number if str(number) == value else value
    return value


def _word(value: Any) -> str:
    return "" if value is None else values.word(value) or ""


def _mapping(value: Any) -> dict[str, Any]:
    if value not in (None, "") and not isinstance(value, dict):
        raise ValueError("expected keys and values")
    return value or {}


def _conversion(value: Any) -> tuple[str, str]:
    fields = fields_of(_mapping(value))
    return _word(fields.get("repository")), _word(fields.get("quantize"))


def _variants(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list) else []
    return tuple(_word(fields_of(item).get("model") if isinstance(item, dict) else item) for item in items)


def _files(value: Any) -> tuple[ListedFile, ...]:
    items = [item for item in (value if isinstance(value, list) else [value]) if item not in (None, "")]
    if len(items) > MAX_FILES:
        raise ValueError(f"expected at most {MAX_FILES} files")
    files = []
    for item in items:
        (file,) = FILES([item])
        sha256 = file["sha256"].strip().lower().removeprefix("sha256:")
        if not re.fullmatch(r"([0-9a-f]{64})?", sha256):
            raise ValueError(f"the sha256 of {file['filename'][:200]!r} is not 64 hex digits")
        # A rounded size, such as 1.5GB, would fail the check of the file's length.
        size = fields_of(item).get("size")
        size_bytes = size if type(size) is int and size > 0 else 0
        files.append(ListedFile(file["filename"].strip(), file["uri"].strip(), sha256, size_bytes))
    return tuple(files)


def _size(value: Any) -> int:
    """Bytes in `108MB` or `1.5 GiB`. A size is only advice, so one that cannot be read is unknown."""
    if not (match := _SIZE.fullmatch(str(value).strip().lower())):
        return 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
