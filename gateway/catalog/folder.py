"""The catalog: finds models by name, and rescans the models folder when it changes."""

import difflib
import logging
import os
import time
import unicodedata
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Final

from gateway.catalog import aliases, yaml
from gateway.catalog.config import files, presets
from gateway.catalog.config.build import Built, Source, build, with_preset
from gateway.catalog.config.files import ConfigFile
from gateway.catalog.model import Broken, Model
from gateway.catalog.watch import Stamp, stamp
from gateway.catalog.weights.gguf import plain_stem
from gateway.errors import YardError, is_out_of_descriptors
from gateway.settings import Settings

log = logging.getLogger(__name__)

# A request always checks its own model's files and the folder's list of names. The only change that
# it can miss is another file taking over that model's name, and only for this long.
_RESCAN_S: Final = 1.0
# The most presets and aliases between a name and its model.
_MAX_CHAIN: Final = 8
_MAX_NAME_CHARS: Final = 2048


@dataclass(frozen=True)
class _Scan:
    folder_stamp: Stamp = None
    taken_at: float = -_RESCAN_S
    config_files: dict[Path, ConfigFile] = field(default_factory=dict)
    # By model name. The source is None if the file does not parse.
    named: dict[str, tuple[ConfigFile, Source | None]] = field(default_factory=dict)
    other_files: list[str] = field(default_factory=list)
    config_names: list[str] = field(default_factory=list)


class Catalog:
    """Safe to call from several threads: a scan is replaced whole, and a race only repeats work."""

    def __init__(self, settings: Settings, *, quiet: bool = False) -> None:
        self._settings = settings
        self._quiet = quiet
        self._scan = _Scan()
        self._built: dict[str, tuple[Source, Built]] = {}
        self._logged: dict[str, tuple[str, ...]] = {}

    def find(self, name: str | None, *, wildcards: bool = True) -> Model:
        """The model that a request names; with no name, the first. Raises YardError."""
        if not name:
            return self._first()
        return self.follow(self._look_up(self._scan_for(name), name, wildcards))

    def follow(self, built: Built, chain: tuple[str, ...] = ()) -> Model:
        """The model that answers for a valid config. `chain` has the names that led to it."""
        if built.model:
            return built.model
        parsed = built.parsed
        key = "alias" if "alias" in parsed.values else "base"
        chain, target = (*chain, parsed.values["name"]), parsed.values[key]

        def refusal(cause: str, remedy: str) -> YardError:
            return yaml.config_error(parsed.where, parsed.line(key), f"{key}: {cause}", remedy)

        try:
            found = self._look_up(self._scan_for(target), target)
        except YardError as error:
            raise refusal(error.cause, error.remedy) from None
        if key == "alias" and "alias" in found.parsed.values:
            raise refusal(f"{target!r} is an alias too", "Name a model")
        if (name := found.parsed.values["name"]) in chain or len(chain) > _MAX_CHAIN:
            fault = "is a cycle" if name in chain else f"has more than {_MAX_CHAIN} steps"
            raise refusal(f"{' -> '.join((*chain, name))} {fault}", "Name a model that has weights")
        model = self.follow(found, chain)
        if key == "alias":
            return model
        if presets.sets_defaults(parsed) and "completion" not in model.abilities:
            cause = f"{target!r} writes no text, so it has no use for a preset's keys"
            raise refusal(cause, "Name a language model, or use `alias`")
        return with_preset(model, parsed, Path(parsed.where))

    def alias_owner(self, alias: str) -> str | None:
        """The config that a request for this name goes to, if any does."""
        scan = self._scan_for(alias)
        return alias if alias in scan.named else aliases.owner(alias, self._aliases(scan))

    def find_cached(self, name: str) -> Model | None:
        """What `find` would return, if its cached answer is still current; otherwise None.

        It only checks the model's own files for changes, so it is cheap enough for the event loop.
        """
        built = self._cached_by_name(name)
        if built and (target := built.parsed.values.get("alias")):
            built = self._cached_by_name(target)
        return built.model if built else None

    def models(self) -> list[Model]:
        """Every model that can be asked for, by name. An alias or a preset is a copy of its target."""
        return [item for item in self._everything() if isinstance(item, Model)]

    def broken(self) -> list[Broken]:
        return [item for item in self._everything() if isinstance(item, Broken)]

    def _first(self) -> Model:
        if not (models := sorted(self.models(), key=lambda model: bool(model.alias_of))):
            cause = f"There is no model in {self._settings.models_path}"
            remedy = "Run `llamayard pull smollm2`, or choose another folder with MODELS_PATH"
            raise self._unreadable() or YardError("model_not_found", cause, remedy, param="model")
        return self.find(next((model for model in models if "chat" in model.abilities), models[0]).name)

    def _everything(self) -> list[Model | Broken]:
        scan = self._rescan()
        items: list[Model | Broken] = []
        paths = {name: self._settings.models_path / name for name in self._loose_files(scan)}
        paths = {name: path for name, path in paths.items() if files.is_listed(path)}
        paths |= {name: config_file.path for name, (config_file, _) in scan.named.items()}
        listed = self._aliases(scan)
        more = {alias for names in listed.values() for alias in names if not aliases.is_pattern(alias)}
        for name in sorted(paths.keys() | more):
            try:
                built = self._look_up(scan, name)
                model = self.follow(built)
            except YardError as error:
                if error.code != "model_not_found" and name in paths:
                    items.append(Broken(name, paths[name], error))
                continue
            if name not in paths or not built.model:
                model = replace(model, name=name, path=paths.get(name, model.path), alias_of=model.name)
            items.append(model)
        return items

    def _look_up(self, scan: _Scan, name: str, wildcards: bool = False) -> Built:
        """A config that is neither wrong nor disabled. Names are looked up, never joined to a path."""
        config_file, source = self._by_name(scan, name) or self._by_alias(scan, name, wildcards)
        if source is None:
            assert config_file and config_file.error
            raise _fresh(config_file.error)
        built = self._build(source)
        if built.parsed.values.get("disabled"):
            cause = f"The model {source.name!r} is disabled ({built.parsed.place('disabled')})"
            raise YardError("model_not_found", cause, "Remove `disabled` to serve it", param="model")
        if built.parsed.failures:
            raise _fresh(built.parsed.failures[0])
        return built

    def _by_alias(self, scan: _Scan, name: str, wildcards: bool) -> tuple[ConfigFile | None, Source | None]:
        listed, untagged = self._aliases(scan), name.removesuffix(":latest")
        for spelling, patterns in ((name, False), (untagged, wildcards), (name, wildcards)):
            if len(name) <= _MAX_NAME_CHARS and (
                owner := aliases.owner(spelling, listed, wildcards=patterns)
            ):
                return scan.named[owner]
        raise self._unreadable() or self._not_found(scan, name)

    def _aliases(self, scan: _Scan) -> dict[str, list[str]]:
        """The `aliases` of each config that is not disabled."""
        configs = {
            name: self._build(source).parsed.values for name, (_, source) in scan.named.items() if source
        }
        return {name: each.get("aliases", []) for name, each in configs.items() if not each.get("disabled")}

    def _by_name(self, scan: _Scan, name: str) -> tuple[ConfigFile | None, Source | None] | None:
        """Try the name, its Unicode normal forms, file names, and then the name without `:latest`."""
        if found := scan.named.get(name):
            return found
        for form in ("NFC", "NFD"):
            if found := scan.named.get(unicodedata.normalize(form, name)):
                return found
        for config_file in scan.config_files.values():
            if config_file.path.stem == name and (config_file.error or len(config_file.sources) == 1):
                return scan.named[config_file.names[0]]
        folder = self._settings.models_path
        if name in scan.other_files and os.path.isfile(folder / name):
            return None, files.bare_source(folder / name)
        for file_name in self._loose_files(scan):
            if plain_stem(Path(file_name)) == name and files.is_listed(folder / file_name):
                return None, files.bare_source(folder / file_name)
        # Ollama's routes list each model with this tag, and clients carry it to the other routes.
        if name.endswith(":latest") and not (untagged := name.removesuffix(":latest")).endswith(":latest"):
            return self._by_name(scan, untagged)
        return None

    def _loose_files(self, scan: _Scan) -> list[str]:
        """Files that no config points at."""
        if not scan.other_files:
            return []
        used = {file for _, source in scan.named.values() if source for file in self._build(source).files}
        unparsed = {word for config_file in scan.config_files.values() for word in config_file.words}
        return [
            name
            for name in scan.other_files
            if self._settings.models_path / name not in used
            and name not in unparsed
            and name not in scan.named
        ]

    def _unreadable(self) -> YardError | None:
        """A folder that cannot be listed looks empty, though its models are there."""
        if self._scan.config_names or self._scan.other_files:
            return None
        try:
            os.listdir(folder := self._settings.models_path)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            if is_out_of_descriptors(error):
                raise
            cause = f"The models folder {folder} cannot be read ({error.strerror})"
            return YardError("model_config_invalid", cause, "Check its permissions and its disk")
        return None

    def _not_found(self, scan: _Scan, name: str) -> YardError:
        known = [*scan.named, *(file for file in self._loose_files(scan) if file.lower().endswith(".gguf"))]
        near = difflib.get_close_matches(name[:200].lower(), known, 1)
        remedy = (
            f"The models folder is {self._settings.models_path}. List its models with `llamayard ls`, "
            "get one with `llamayard pull`, or choose another folder with MODELS_PATH"
        )
        remedy = f"Did you mean {near[0]!r}? {remedy}" if near else remedy
        return YardError("model_not_found", f"There is no model named {name[:200]!r}", remedy, param="model")

    def _build(self, source: Source) -> Built:
        if (built := self._cached(source)) is None:
            built = build(source, self._settings)
            self._built[source.name] = (source, built)
            warnings = built.model.warnings if built.model else built.parsed.warnings()
            self._log_once(source.name, (*map(str, built.parsed.failures), *warnings))
        return built

    def _cached(self, source: Source) -> Built | None:
        known, built = self._built.get(source.name, (None, None))
        is_same = known is source or (source.path is None and known == source)
        return built if built and is_same and not built.watch.is_stale() else None

    def _cached_by_name(self, name: str) -> Built | None:
        scan = self._scan
        source = scan.named[name][1] if self._is_current(scan, name) else None
        built = self._cached(source) if source else None
        return (
            None if built is None or built.parsed.failures or built.parsed.values.get("disabled") else built
        )

    def _scan_for(self, name: str) -> _Scan:
        scan = self._scan
        return scan if self._is_current(scan, name) else self._rescan()

    def _is_current(self, scan: _Scan, name: str) -> bool:
        return (
            name in scan.named
            and time.monotonic() - scan.taken_at < _RESCAN_S
            and scan.folder_stamp == stamp(self._settings.models_path)
            and not scan.named[name][0].watch.is_stale()
        )

    def _rescan(self) -> _Scan:
        folder, previous = self._settings.models_path, self._scan.config_files
        folder_stamp = stamp(folder)
        try:
            config_names, other_files = files.list_folder(folder)
        except OSError:
            # Out of descriptors, the models that are known can still be served.
            if folder_stamp != self._scan.folder_stamp:
                raise
            config_names, other_files = self._scan.config_names, self._scan.other_files
        scan = _Scan(folder_stamp, time.monotonic(), other_files=other_files, config_names=config_names)
        paths = [folder / name for name in config_names if not os.path.isdir(folder / name)]
        if listed := self._settings.config_file:
            paths = [*(path for path in paths if path != listed), listed]
        problems = []
        for path in paths:
            config_file = previous.get(path)
            if config_file is None or config_file.watch.is_stale():
                config_file = files.read_config_file(path)
            scan.config_files[path] = config_file
            problems += _add_names(scan, config_file)
        self._log_once("", tuple(problems))
        for gone in self._built.keys() - scan.named.keys() - set(other_files):
            self._built.pop(gone, None)
            self._logged.pop(gone, None)
        self._scan = scan
        return scan

    def _log_once(self, subject: str, messages: tuple[str, ...]) -> None:
        before, self._logged[subject] = self._logged.get(subject, ()), messages
        for message in messages:
            if message not in before and not self._quiet:
                log.warning("%s", message)


def _add_names(scan: _Scan, config_file: ConfigFile) -> list[str]:
    """Add a file's models to the scan, and return warnings. The last model with a name wins."""
    if config_file.error:
        # A guessed name must not displace a model that is known to have it.
        for name in config_file.names:
            scan.named.setdefault(name, (config_file, None))
        return [str(config_file.error)]
    if not config_file.sources:
        return [f"{config_file.path} holds no model config; install gallery entries with `llamayard pull`"]
    problems = []
    for source in config_file.sources:
        earlier, earlier_source = scan.named.get(source.name, (None, None))
        if earlier and earlier_source:
            problems.append(f"{config_file.path}: replaces the model {source.name!r} of {earlier.path}")
        scan.named[source.name] = (config_file, source)
    return problems


def _fresh(error: YardError) -> YardError:
    """Raising one stored exception again and again would grow its traceback without end."""
    return YardError(error.code, error.cause, error.remedy)
