"""Builds the configs that a gallery file would install, so that `llamayard check` can report on them."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gateway.catalog import safe_paths, yaml
from gateway.catalog.config import entries
from gateway.catalog.config.build import Built, Source, build
from gateway.catalog.config.entries import Entry
from gateway.catalog.config.keys import KEYS, SECTIONS
from gateway.catalog.config.locations import filename_fault, uri_fault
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
    """`own` collects the status of the entry's own keys, which are listed before those of its config."""
    chain = _with_definitions(_read_located(item, own), folder, own)
    if chain[-1].id:
        own.notes.append(f"{own.place('id')}: not checked, as it names an entry of another file")
        own.is_incomplete = True
    _report_ignored(chain[-1], own)
    _check_names(chain, settings.models_path, own)
    config, templates = entries.merged_config(chain, name), entries.merged_templates(chain)
    built = build(Source(config, own.where, name, unwritten=templates, is_partial=True), settings)
    _check_weights_name(built)
    parsed = built.parsed
    parsed.statuses = {f"entry {key}": status for key, status in own.statuses.items()} | parsed.statuses
    # The report lists an entry by its own name, even if its overrides rename the model.
    parsed.values["name"] = name
    parsed.statuses.pop("name", None)
    parsed.failures += own.failures
    parsed.notes += own.notes
    parsed.is_incomplete = own.is_incomplete
    return built


def _read_located(item: yaml.Section, own: ParsedConfig) -> Entry:
    """Parse the entry as an install does, but keep line numbers and go on after an error."""
    fields = dict(item)
    for spelling, value in item.items():
        key = normal_key(spelling)
        own.statuses[key] = KeyStatus(key, "honoured", line=item.lines[spelling])
        if key == "config_file" and isinstance(value, str):
            try:
                # The blank lines make its line numbers those of the file that holds it.
                padded = "\n" * (item.text_lines[spelling] - 1) + value
                fields[spelling] = yaml.load_located(padded, own.where)
            except YardError as error:
                own.fail(key, error, error.cause)
                del fields[spelling]
            if isinstance(fields.get(spelling), str):
                own.reject(key, "expected keys and values", "Correct it")
                del fields[spelling]
    return entries.read_entry(fields, own.where, lambda key, cause: own.reject(key, cause, "Correct it"))


def _report_ignored(entry: Entry, own: ParsedConfig) -> None:
    for key in entry.ignored:
        if key == "config_file":
            own.ignore(key, "the definition that url names takes its place; use overrides")
        elif key in KEYS or key in SECTIONS:
            own.ignore(key, "misplaced key; it belongs under overrides")
        else:
            own.ignore(key, "a gallery entry has no such key")


def _check_names(chain: list[Entry], models_path: Path, own: ParsedConfig) -> None:
    if chain[-1].name:
        try:
            safe_paths.model_name(chain[-1].name)
        except YardError as error:
            own.reject("name", error.cause, error.remedy)
    for file, _ in entries.merged_files(chain):
        if fault := uri_fault(file.uri) or filename_fault(file.filename, models_path):
            own.reject("files", *fault)
    for filename in entries.merged_templates(chain):
        if fault := filename_fault(filename, models_path):
            own.reject("prompt_templates", *fault)


def _check_weights_name(built: Built) -> None:
    """The weights are not downloaded yet, but a file name from 2023 shows their format."""
    if not built.model:
        return
    parsed, name = built.parsed, built.model.spec.weights_name
    backend = parsed.values["backend"]
    if built.model.backend == "diffusion" and name == formats.NCNN_FOLDER:
        parsed.reject("backend", f"the backend {backend!r} {formats.NCNN_CAUSE}", formats.NCNN_REMEDY)
    elif built.model.backend == "llama" and formats.is_named_ggml(name):
        cause = f"by its name, {name} is a 2023 GGML file, which {backend!r} no longer loads"
        parsed.notes.append(f"{parsed.place('parameters.model')}: {cause}")


def _with_definitions(entry: Entry, folder: Path, own: ParsedConfig) -> list[Entry]:
    """The definitions behind `entry`, then `entry` itself."""
    chain = [entry]
    while url := chain[0].url:
        if len(chain) > entries.MAX_DEFINITIONS:
            own.reject("url", "it leads from one definition to another without end", "Correct the url keys")
            break
        chain[0:1] = [_definition_beside(url, folder, own), entries.without_own_config(chain[0])]
    return chain


def _definition_beside(url: str, folder: Path, own: ParsedConfig) -> Entry:
    """A check uses no network, so it looks for the file that `url` names in the index's own folder."""
    if "://" in url and (fault := uri_fault(url)):
        own.reject("url", *fault)
        return Entry()
    path = folder / re.split(r"[@?#]", url.rpartition("/")[2])[0]
    if (document := _load_definition(path, stamp(path))) is None:
        own.notes.append(f"{own.place('url')}: not checked, as there is no readable {path.name} beside it")
        own.is_incomplete = True
        return Entry()
    try:
        return entries.read_definition(document, path.name)
    except YardError as error:
        own.reject("url", error.cause, error.remedy)
        return Entry()


@functools.lru_cache(maxsize=256)
def _load_definition(path: Path, _stamp: Stamp) -> dict[str, Any] | None:
    """It is loaded without line numbers, which a report would take for those of the index."""
    try:
        document = entries.load_document(read_small(path), str(path))
    except (YardError, ValueError):
        return None
    return document if isinstance(document, dict) else None
