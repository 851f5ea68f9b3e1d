"""What a path that the operator names holds: weights, a folder of them, or a Modelfile."""

import os
import re
from dataclasses import replace
from pathlib import Path

from gateway.catalog import Catalog, yaml
from gateway.catalog.config.entries import Entry, merged_config
from gateway.catalog.config.locations import CONFIG_SUFFIXES
from gateway.catalog.weights import formats
from gateway.catalog.weights.gguf import plain_stem, split_parts
from gateway.errors import YardError
from gateway.gallery.imports import folders, stores
from gateway.gallery.imports.source import Importable
from gateway.gallery.ollama import modelfile, names
from gateway.settings import Settings


def at_path(path: Path, settings: Settings) -> Importable:
    """Raises YardError."""
    path = Path(os.path.abspath(path))
    if os.path.isfile(path / "Modelfile"):
        path /= "Modelfile"
    if path.suffix.lower() in CONFIG_SUFFIXES:
        raise YardError("invalid_request", f"{path} is a config", "Install it with `llamayard pull`")
    return _weights(path) if os.path.isdir(path) or formats.is_weights(path) else _modelfile(path, settings)


def _weights(path: Path) -> Importable:
    if not os.path.isdir(path):
        source = Importable("path", str(path), plain_stem(path).lower(), split_parts(path))
        if any(path.parent.glob("*mmproj*.gguf")):
            source.warnings.append("A projector lies beside it; to use that too, import the folder")
        return source
    if any(path.glob("blobs/sha256-*")):
        cause = f"{path} is a store of Ollama's"
        raise YardError("invalid_request", cause, "Set OLLAMA_MODELS to it, and import its models by name")
    models = list(folders.models_in(path, "path", path.name))
    if len(models) != 1:
        held = ", ".join(each.weights[0].name for each in models[:8] if each.weights)
        cause = f"{path} holds several models ({held})" if models else f"{path} holds no model"
        raise YardError("invalid_request", cause, "Name a GGUF file, a folder of safetensors or a Modelfile")
    return replace(models[0], name=str(path))


def _modelfile(path: Path, settings: Settings) -> Importable:
    read = modelfile.read(path)
    models: list[Importable] = []
    companions: dict[str, list[Path]] = {}
    for each in read.references:
        file = Path(os.path.abspath(path.parent / os.path.expanduser(each.value.replace("\\", "/"))))
        try:
            if key := _companion_key(each.word, file):
                companions.setdefault(key, []).append(file)
            elif models:
                raise YardError("invalid_request", "A second model is named", "Keep one FROM line")
            else:
                models.append(_weights(file) if os.path.exists(file) else _by_name(each.value, settings))
        except YardError as error:
            raise yaml.config_error(path, each.line, f"{each.word}: {error.cause}", error.remedy) from None
    if not models:
        raise yaml.config_error(path, 0, "FROM names only a projector", "Add a FROM line for the model")
    base, custom = models[0], read.customization
    # `mario/Modelfile`, `mario.Modelfile` and `Modelfile.mario` all make `mario`.
    name = re.sub(r"(?i)[-_.]?modelfile|\.txt$", "", path.name).strip("-_.") or path.parent.name
    config = merged_config([Entry(config=base.config), Entry(config=custom.config)], name)
    config.pop("name", None)
    return replace(
        base,
        store="path",
        name=str(path),
        model_name=name.lower(),
        companions=base.companions | companions,
        config=config,
        warnings=(base.warnings if base.store == "ollama" else []) + custom.warnings,
    )


def _companion_key(word: str, file: Path) -> str:
    """The config key for a file that is not the model itself."""
    facts = formats.facts_of(file)
    if word == "FROM":
        return "mmproj" if facts and formats.is_projector(facts) else ""
    if not facts:
        raise YardError("invalid_request", f"{file} is not a GGUF file", "Name one, or remove the line")
    return "lora_adapters" if word == "ADAPTER" else "draft_model"


def _by_name(text: str, settings: Settings) -> Importable:
    """A model that is installed here, or else one in Ollama's store."""
    name = names.parse(text)
    if not name or text.lower().endswith(formats.SUFFIXES):
        raise YardError(
            "not_found", f"There is no file {text[:300]}", "A path starts at the Modelfile's folder"
        )
    catalog = Catalog(settings, quiet=True)
    installed = {names.file_safe(model.name).casefold(): model.name for model in catalog.models()}
    if base := installed.get(names.file_safe(str(name)).casefold()):
        return Importable("path", text, base, base=base)
    for source in stores.find().models:
        if source.id.casefold() == f"ollama@{name}".casefold():
            source.prefer_own_template()
            return source
    cause = f"{name} is neither installed here nor in Ollama's store"
    raise YardError("model_not_found", cause, f"Run `llamayard pull ollama://{name}` first")
