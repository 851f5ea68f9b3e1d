"""The configs in one YAML file, and the weights that lie in a folder with none."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from gateway.catalog import yaml
from gateway.catalog.config.build import Source
from gateway.catalog.config.locations import CONFIG_SUFFIXES
from gateway.catalog.config.parser import normal_key
from gateway.catalog.config.values import is_one_line
from gateway.catalog.watch import Watch
from gateway.catalog.weights import formats
from gateway.catalog.weights.gguf import split_parts
from gateway.errors import YardError, is_out_of_descriptors
from gateway.files import decode_text

_NOT_WEIGHTS: Final = (
    *CONFIG_SUFFIXES,
    ".tmpl",
    ".jinja",
    ".json",
    ".txt",
    ".md",
    ".partial",
    ".lock",
    ".gz",
)
_GALLERY_KEYS: Final = frozenset(("url", "config_file", "files", "prompt_templates", "id", "urls"))
_DESCRIPTION_KEYS: Final = frozenset(("name", "description", "license", "icon", "tags"))
_NAME_LINE: Final = re.compile(r"""^(?:- |  )?name: *["']?([^\s"'#](?:[^\n"'#]*[^\s"'#])?)""", re.MULTILINE)


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    watch: Watch
    sources: tuple[Source, ...] = ()
    # If the file does not parse, `names` and `words` are guessed from its text. Those models then report
    # the error, and their weights are not served as models without a config.
    error: YardError | None = None
    names: tuple[str, ...] = ()
    words: frozenset[str] = frozenset()


def read_config_file(path: Path) -> ConfigFile:
    watch, data = Watch(), b""
    try:
        data = watch.read(path)
        document = yaml.load_located(data, path)
        sources = () if is_gallery(document) else sources_in(document, path, hashlib.sha256(data).hexdigest())
    except YardError as error:
        text = decode_text(data[:65536])
        names = tuple(dict.fromkeys(_NAME_LINE.findall(text))) or (path.stem,)
        return ConfigFile(
            path, watch, error=error, names=names, words=frozenset(re.findall(r"[\w.+-]+", text))
        )
    return ConfigFile(path, watch, sources, names=tuple(source.name for source in sources))


def sources_in(document: Any, path: Path, digest: str = "") -> tuple[Source, ...]:
    """A file holds one config or a list of them. Raises YardError if it holds anything else."""
    if isinstance(document, dict):
        return (Source(document, str(path), _name_in(document) or path.stem, path, digest),)
    if not isinstance(document, list) or not all(isinstance(item, dict) for item in document):
        cause = "the file is empty" if document is None else "expected a model config, or a list of them"
        raise yaml.config_error(
            path, 1, cause, "Write keys such as `name: my-model`, with a space after the colon"
        )
    # Each has its own digest, so that editing one model of a list reloads no other.
    return tuple(
        Source(item, str(path), _name_in(item) or f"{path.stem}-{number}", path, repr(item))
        for number, item in enumerate(document, 1)
    )


def is_gallery(document: Any) -> bool:
    """Whether this is a gallery index, a definition or a preload list, which may lie among the configs."""
    items = document if isinstance(document, list) else [document]
    items = [
        {normal_key(key): value for key, value in item.items()} for item in items if isinstance(item, dict)
    ]
    return any(map(_is_entry, items))


def _is_entry(item: dict[str, Any]) -> bool:
    if item.keys() & {"parameters", "backend"}:
        return False
    is_empty_definition = "license" in item and item.keys() <= _DESCRIPTION_KEYS
    return is_empty_definition or bool(item.keys() & _GALLERY_KEYS) or isinstance(item.get("overrides"), dict)


def list_folder(folder: Path) -> tuple[list[str], list[str]]:
    """The names of the configs in `folder`, and of the other files that could be weights."""
    try:
        names = sorted(name for name in os.listdir(folder) if name[0] != "." and is_one_line(name))
    except OSError as error:
        if is_out_of_descriptors(error):
            raise
        return [], []
    configs = [name for name in names if name.lower().endswith(CONFIG_SUFFIXES)]
    return configs, [name for name in names if not name.lower().endswith(_NOT_WEIGHTS)]


def bare_source(path: Path) -> Source:
    return Source({"parameters": {"model": path.name}}, str(path), path.name)


def is_listed(path: Path) -> bool:
    """Whether a file that no config names is a whole model by itself."""
    if not os.path.isfile(path):
        return False
    if path.suffix.lower() == ".gguf":
        facts = formats.facts_of(path)
        return split_parts(path)[0] == path and not (facts and formats.is_accessory(facts))
    backend = formats.backend_of(path)
    return backend == "whisper" or (backend == "piper" and os.path.isfile(f"{path}.json"))


def _name_in(config: dict[str, Any]) -> str:
    names = [value for key, value in config.items() if normal_key(key) == "name" and isinstance(value, str)]
    return names[-1].strip() if names else ""
