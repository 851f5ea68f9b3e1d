"""The configs that a gallery file would install, as far as the files beside it can tell."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gateway.catalog import yaml
from gateway.catalog.config.build import Built, Source, build
from gateway.catalog.config.keys import ENTRY_KEYS, FILES, KEYS, PROMPT_TEMPLATES, SECTIONS
from gateway.catalog.config.locations import download_fault, uri_fault
from gateway.catalog.config.parser import KeyStatus, ParsedConfig, normal_key
from gateway.catalog.watch import Stamp, read_small, stamp
from gateway.catalog.weights import formats
from gateway.errors import YardError
from gateway.settings import Settings


def build_entries(document: Any, path: Path, settings: Settings) -> Iterator[Built]:
    """Each entry of an index or a preload list, or the one definition that the file is."""
    for item in document if isinstance(document, list) else [document]:
        if not isinstance(item, yaml.Section):
            raise yaml.config_error(path, 0, "an item of the list is no entry", "Give it a name and a url")
        name = next((item[key] for key in ("name", "id") if isinstance(item.get(key), str)), path.stem)
        where = f"{path}, entry {name!r}" if isinstance(document, list) else str(path)
        yield _build_entry(item, name, ParsedConfig(where), path.parent, settings)


def _build_entry(item: yaml.Section, name: str, own: ParsedConfig, folder: Path, settings: Settings) -> Built:
    """`own` takes the verdicts on the entry's own keys, which end up in front of those on its config."""
    fields = _judge_keys(item, own)
    definition = _definition_beside(fields.get("url"), folder, own)
    unwritten: dict[str, str] = {}
    for part in (definition, fields):
        unwritten |= {
            f"{each['name']}.tmpl": each["content"] for each in _read(own, part, "prompt_templates")
        }
        for file in _read(own, part, "files"):
            if fault := download_fault(file, folder):
                own.reject("files", *fault)
    is_own = "url" not in fields
    base = _config_file(own, fields if is_own else definition, item.text_lines.get("config_file", 0) * is_own)
    config = _merged(
        _merged(yaml.Section(), base, keep_lines=is_own), _overrides(own, fields), keep_lines=True
    )
    config["name"] = name
    built = build(Source(config, own.where, name, unwritten=unwritten, is_partial=True), settings)
    _judge_weights(built)
    parsed = built.parsed
    parsed.statuses = {f"entry {key}": verdict for key, verdict in own.statuses.items()} | parsed.statuses
    parsed.statuses.pop("name", None)
    parsed.failures += own.failures
    parsed.notes += own.notes
    return built


def _judge_weights(built: Built) -> None:
    """The file is not there to be read, but the names of 2023 give their formats away."""
    if not built.model:
        return
    parsed, name = built.parsed, built.model.spec.weights_name
    backend = parsed.values["backend"]
    if built.model.backend == "diffusion" and name == formats.NCNN_FOLDER:
        parsed.reject("backend", f"the backend {backend!r} {formats.NCNN_CAUSE}", formats.NCNN_REMEDY)
    elif built.model.backend == "llama" and formats.is_named_ggml(name):
        cause = f"by its name, {name} is a 2023 GGML file, which {backend!r} no longer loads"
        parsed.notes.append(f"{parsed.place('parameters.model')}: {cause}")


def _judge_keys(item: yaml.Section, own: ParsedConfig) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for spelling, value in item.items():
        key = normal_key(spelling)
        own.statuses[key] = KeyStatus(key, "honoured", line=item.lines.get(spelling, 0))
        if key in ENTRY_KEYS:
            fields |= {} if value is None else {key: value}
        elif key in KEYS or key in SECTIONS:
            own.ignore(key, "misplaced key; it belongs under overrides")
        else:
            own.ignore(key, "a gallery entry has no such key")
    return fields


def _read(own: ParsedConfig, fields: dict[str, Any], key: str) -> list[dict[str, str]]:
    try:
        return list((FILES if key == "files" else PROMPT_TEMPLATES)(fields.get(key)))
    except ValueError as error:
        own.reject(key, str(error), "Correct it")
        return []


def _overrides(own: ParsedConfig, fields: dict[str, Any]) -> dict[str, Any]:
    if isinstance(overrides := fields.get("overrides", {}), dict):
        return overrides
    own.reject("overrides", "expected a model config's keys", "Indent them below it")
    return {}


def _config_file(own: ParsedConfig, fields: dict[str, Any], first_line: int) -> dict[str, Any]:
    config = fields.get("config_file")
    try:
        if isinstance(config, str):
            # The blank lines make its line numbers those of the file that holds it.
            config = yaml.load_located("\n" * (first_line - 1) + config, own.where)
    except YardError as error:
        own.fail("config_file", error, error.cause)
        return {}
    if config is not None and not isinstance(config, dict):
        own.reject("config_file", "expected a model config", "Correct it")
    return config if isinstance(config, dict) else {}


def _definition_beside(url: Any, folder: Path, own: ParsedConfig) -> dict[str, Any]:
    """A check uses no network, so it looks for the file that `url` names in the index's own folder."""
    if url is None:
        return {}
    if not isinstance(url, str):
        own.reject("url", "expected a URI", "Correct it")
        return {}
    if "://" in url and (fault := uri_fault(url)):
        own.reject("url", *fault)
        return {}
    path = folder / re.split(r"[@?#]", url.rpartition("/")[2])[0]
    if (definition := _load_definition(path, stamp(path))) is None:
        own.notes.append(f"{own.place('url')}: not checked, as there is no readable {path.name} beside it")
    return definition or {}


@functools.lru_cache(maxsize=256)
def _load_definition(path: Path, _stamp: Stamp) -> dict[str, Any] | None:
    try:
        document = yaml.load_located(read_small(path), path)
    except (YardError, ValueError):
        return None
    return document if isinstance(document, dict) else None


def _merged(base: yaml.Section, top: dict[str, Any], keep_lines: bool) -> yaml.Section:
    """Mappings merge and all else is replaced. Lines of another file would mislead, and are dropped."""
    result = yaml.Section()
    result.update(base)
    result.lines, result.text_lines = dict(base.lines), dict(base.text_lines)
    for key, value in top.items():
        if isinstance(value, dict):
            below = base.get(key)
            value = _merged(below if isinstance(below, yaml.Section) else yaml.Section(), value, keep_lines)
        result[key] = value
        if keep_lines and isinstance(top, yaml.Section):
            result.lines[key], result.text_lines[key] = top.lines[key], top.text_lines[key]
    return result
