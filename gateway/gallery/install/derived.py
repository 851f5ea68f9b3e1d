"""The config of a model that is made from an installed one."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gateway.catalog import Catalog
from gateway.catalog.config import presets
from gateway.catalog.config.entries import Entry, fields_of, load_document, merged_config
from gateway.catalog.config.parser import normal_key, parse_config
from gateway.catalog.watch import read_small
from gateway.errors import YardError
from gateway.gallery.install import texts
from gateway.gallery.install.manifest import Record, Records
from gateway.gallery.resolve.plan import Artifacts, Plan
from gateway.settings import Settings

_OWN_KEYS = ("name", "aliases", "description", "base")


def derived_config(name: str, base: str, changes: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """A preset of `base` if that can be, and otherwise a copy of its config that names the same files."""
    chain = _chain(base, Catalog(settings, quiet=True))
    is_preset = presets.may_set(parse_config(changes, name).values)
    # A model that is made from itself keeps what it has, and so does not become its own base.
    names = [each for each, _ in chain]
    below = names.index(name) + 1 if name in names else 0
    if is_preset and below < len(chain):
        head, inherited = {"base": names[below]}, chain[:below]
    else:
        head, inherited = {}, chain
    if below:
        head |= {
            key: value for key, value in chain[below - 1][1].items() if key in ("aliases", "description")
        }
    if "template" in changes:
        inherited = [(each, _without(config, "template", "roles")) for each, config in inherited]
    return merged_config([*_layers(inherited), Entry(config=changes)], name, head)


def presets_of(name: str, settings: Settings) -> dict[str, Record | None]:
    """The presets whose `base` is `name`, each with its record if an install wrote it as it now is."""
    catalog, records, found = Catalog(settings, quiet=True), Records(settings.models_path), {}
    for preset in filter(None, (model.preset for model in catalog.models())):
        base = catalog.find(preset.base)
        if name == (base.preset or base).name:
            record = records.model(preset.path.stem) if preset.path and base.path else None
            found[preset.name] = record if record and records.is_unedited(record) else None
    return found


def detach_presets(name: str, settings: Settings) -> None:
    """Keep the copies of `name` as they are, before it is deleted or replaced. Edited presets are left."""
    home, records = settings.models_path, Records(settings.models_path)
    for preset, record in presets_of(name, settings).items():
        if not record:
            continue
        catalog = Catalog(settings, quiet=True)
        chain, base = _chain(preset, catalog), catalog.find(name)
        head = {"base": chain[2][0]} if chain[2:] else {}
        own = Entry(config=_without(chain[0][1], "base", "stopwords"))
        config = merged_config([*_layers(chain[:2]), own], preset, head)
        prepared = texts.prepare(Plan(record.name, config, Artifacts()), home, record, force=True)
        # It takes over the base's files, and the policies for the URIs that it now names.
        if base.path and not head and (theirs := records.model(base.path.stem)):
            templates = [each for each in theirs.texts if each != base.path.name]
            record = replace(record, files=[*theirs.files, *templates], reaches=theirs.reaches)
        records.save_model(replace(record, texts=prepared.digests))
        prepared.write(home)


def _layers(chain: list[tuple[str, dict[str, Any]]]) -> list[Entry]:
    """What a chain passes on, the base first. Stop strings add up, as they do between presets."""
    configs = [_without(config, *_OWN_KEYS) for _, config in reversed(chain)]
    stops = [stop for config in configs for stop in parse_config(config, "").values.get("stopwords", ())]
    return [
        Entry(config=each) for each in (*configs, {"stopwords": [*dict.fromkeys(stops)]} if stops else {})
    ]


def _chain(name: str, catalog: Catalog) -> list[tuple[str, dict[str, Any]]]:
    """The name and the written config of `name`, and of each base below it."""
    model = catalog.find(name, wildcards=False)
    if preset := model.preset:
        return [(preset.name, _written(preset.name, preset.path)), *_chain(preset.base, catalog)]
    if model.path is None:
        return [(model.name, {"parameters": {"model": model.spec.weights_name}})]
    config = _written(model.name, model.path)
    # Weights that are found by the model's name would not be found by the new one.
    weights = {"parameters": {"model": model.spec.weights_name}} if model.spec.weights_name else {}
    return [(model.name, merged_config([Entry(config=config)], model.name, weights))]


def _written(name: str, path: Path | None) -> dict[str, Any]:
    document = load_document(read_small(path), str(path)) if path else {}
    if isinstance(document, dict):
        return document
    for number, item in reversed(list(enumerate(document, 1))):
        if path and str(fields_of(item).get("name") or f"{path.stem}-{number}").strip() == name:
            return dict(item)
    raise YardError("conflict", f"{path} has just changed", "Try again")


def _without(config: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in config.items() if normal_key(key) not in keys}
