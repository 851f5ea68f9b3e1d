"""Finds the models in Ollama's store, LM Studio's folder and the Hugging Face cache. It writes nothing."""

import difflib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final
from urllib.parse import unquote

from gateway.catalog.watch import read_small
from gateway.errors import YardError
from gateway.files import decode_text
from gateway.gallery.imports import folders
from gateway.gallery.imports.source import Importable
from gateway.gallery.ollama import manifest, names

TITLES: Final = {"ollama": "Ollama", "lmstudio": "LM Studio", "huggingface": "the Hugging Face cache"}
# Where Ollama's install script and Arch's package keep the models of their services.
_OLLAMA_SERVICES: Final = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama")


@dataclass
class Found:
    models: list[Importable] = field(default_factory=list)
    # Every folder that was looked in.
    folders: list[Path] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def named(self, text: str) -> Importable:
        """By `name` or `store@name`, in any case. The text is only compared, and never made a path."""
        store, _, name = text.strip().casefold().rpartition("@")
        models = [each for each in self.models if store in ("", each.store)]
        wanted = names.untagged(name)
        matches = [each for each in models if each.name.casefold() == wanted]
        # A repository needs no tag if only one quantisation of it is here.
        matches = matches or [each for each in models if each.name.casefold().rpartition(":")[0] == name]
        if len(matches) == 1:
            return matches[0]
        if matches:
            remedy = f"Choose one of {', '.join(each.id for each in matches)}"
            raise YardError("invalid_request", f"{text[:200]!r} names several models", remedy, param="id")
        remedy = "`llamayard import` lists what was found, and where it looked"
        if near := difflib.get_close_matches(text[:200], [each.name for each in self.models], 1):
            remedy = f"Did you mean {near[0]!r}? {remedy}"
        cause = f"No model named {text[:200]!r} was found in Ollama, LM Studio or the Hugging Face cache"
        raise YardError("model_not_found", cause, remedy, param="id")


def find() -> Found:
    found, models = Found(), dict[str, Importable]()
    stores: list[tuple[list[Path], Callable[[Path], Iterator[Importable]]]] = [
        (_chosen("OLLAMA_MODELS") or [_home() / ".ollama/models", *map(Path, _OLLAMA_SERVICES)], _in_ollama),
        (_chosen("LMSTUDIO_MODELS") or _lm_studio_folders(), _in_lm_studio),
        ([_hub_cache()], _in_hub_cache),
    ]
    for roots, scan in stores:
        for root in dict.fromkeys(roots):
            found.folders.append(root)
            try:
                os.listdir(root)
                for source in scan(root):
                    models.setdefault(source.id.casefold(), source)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                remedy = "; add this user to the group ollama" if scan is _in_ollama else ""
                found.warnings.append(f"{root} cannot be read ({error.strerror}){remedy}")
    found.models = list(models.values())
    return found


def _in_ollama(root: Path) -> Iterator[Importable]:
    """Each file `HOST/NAMESPACE/MODEL/TAG` is a model. The older tree may repeat those of the newer."""
    for path in [*sorted(root.glob("manifests-v2/*/*/*/*")), *sorted(root.glob("manifests/*/*/*/*"))]:
        host, namespace, model, tag = path.parts[-4:]
        if name := names.parse(f"{unquote(host)}/{namespace}/{model}:{tag}"):
            source = Importable("ollama", str(name), str(name))
            try:
                _add_layers(source, path, root / "blobs")
            except YardError as error:
                source.failure = YardError("invalid_request", error.cause, error.remedy)
            yield source


def _add_layers(source: Importable, path: Path, blobs: Path) -> None:
    def blob(layer: manifest.Layer) -> Path:
        return blobs / f"sha256-{layer.sha256}"

    data = read_small(path, manifest.MAX_BYTES)
    # Ollama fetches only the build that it runs.
    if build := next(filter(os.path.exists, map(blob, manifest.gguf_builds(data))), None):
        data = read_small(build, manifest.MAX_BYTES)
    listed = manifest.read(data, source.name)
    source.weights = list(map(blob, listed.of_kind("model")))
    for key, kind in (("mmproj", "projector"), ("lora_adapters", "adapter")):
        if layers := listed.of_kind(kind):
            source.companions[key] = list(map(blob, layers))
    custom = listed.customization(
        {each.kind: read_small(blob(each), manifest.MAX_BYTES) for each in listed.texts}
    )
    source.config, source.warnings = custom.config, custom.warnings


def _in_lm_studio(root: Path) -> Iterator[Importable]:
    for folder in sorted(root.glob("[!.]*/[!.]*/")):
        yield from folders.models_in(folder, "lmstudio", "/".join(folder.parts[-2:]))


def _in_hub_cache(root: Path) -> Iterator[Importable]:
    for home in sorted(root.glob("models--*")):
        repository, main = home.name.removeprefix("models--").replace("--", "/"), _text(home / "refs/main")
        snapshots = sorted(home.glob("snapshots/*/"), key=os.path.getmtime, reverse=True)
        # A snapshot holds only what was fetched at its commit, so an older one may have other files.
        for snapshot in sorted(snapshots, key=lambda each: each.name != main):
            yield from folders.models_in(snapshot, "huggingface", repository)


def _lm_studio_folders() -> list[Path]:
    pointed = _text(_home() / ".lmstudio-home-pointer")
    homes = [*([Path(pointed)] if pointed else ()), _home() / ".lmstudio", _home() / ".cache/lm-studio"]
    chosen = []
    for home in homes:
        with suppress(ValueError, LookupError, TypeError):
            chosen.append(Path(json.loads(_text(home / "settings.json"))["downloadsFolder"]))
    return [*filter(Path.is_absolute, chosen), *(home / "models" for home in homes)]


def _hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


def _chosen(variable: str) -> list[Path]:
    text = os.environ.get(variable, "").strip().strip("\"'")
    return [Path(os.path.expanduser(text)).absolute()] if text else []


def _home() -> Path:
    return Path(os.path.expanduser("~"))


def _text(path: Path) -> str:
    try:
        return decode_text(read_small(path, manifest.MAX_BYTES)).strip()
    except YardError:
        return ""
