"""The config of a model that is made from an installed one."""

from pathlib import Path
from typing import Any

from gateway.catalog import Catalog
from gateway.catalog.config import presets
from gateway.catalog.config.entries import Entry, fields_of, load_document, merged_config
from gateway.catalog.config.parser import normal_key, parse_config
from gateway.catalog.watch import read_small
from gateway.errors import YardError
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
    if "template" in changes:
        inherited = [(each, _without(config, "template", "roles")) for each, config in inherited]
    layers = [*(_without(config, *_OWN_KEYS) for _, config in reversed(inherited)), changes]
    return merged_config([Entry(config=layer) for layer in layers], name, head)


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
