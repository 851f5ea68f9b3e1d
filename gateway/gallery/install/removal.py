"""Delete a model, and those of its files that no other model uses."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gateway.catalog import Catalog
from gateway.catalog.config import files
from gateway.catalog.config.build import Source, build
from gateway.catalog.weights.gguf import split_parts
from gateway.errors import YardError
from gateway.gallery import folder
from gateway.gallery.install import derived
from gateway.gallery.install.lock import exclusive
from gateway.gallery.install.manifest import Records
from gateway.gallery.install.texts import config_name
from gateway.settings import Settings


@dataclass(frozen=True)
class Target:
    # The name of its record.
    name: str
    config: Path | None
    files: tuple[Path, ...]
    # The name by which presets know it.
    model: str = ""


async def delete(name: str, settings: Settings) -> list[str]:
    """Return the files that were deleted."""
    home = settings.models_path
    # To the catalog, no name means the first model.
    if not name:
        raise YardError("model_not_found", "No model is named", "Say which to delete", param="name")
    with folder.file_errors_explained(home):
        target = await folder.in_thread(lambda: _target(name, settings))
        async with exclusive(home, f"the model {target.name}"):
            return await folder.in_thread(lambda: _remove(target, settings))


def remove_unused(paths: Iterable[Path], settings: Settings) -> list[str]:
    """Delete those that lie in the folder and that no config and no record names."""
    home, records = settings.models_path, Records(settings.models_path)
    used = {home / name for record in records.models() for name in (*record.files, *record.texts)}
    words: set[str] = set()
    for config_file in _config_files(settings):
        words |= config_file.words
        used.update(path for source in config_file.sources for path in _files_of(source, settings, True))
    used |= {Path(os.path.realpath(path)) for path in used}
    removed = []
    for path in dict.fromkeys(paths):
        # A link is deleted, and never followed.
        place = Path(os.path.realpath(path.parent)) / path.name
        is_inside = place.is_relative_to(os.path.realpath(home)) and path.is_relative_to(home)
        is_used = path in used or place in used or words & {path.name, path.stem}
        if is_inside and not is_used and (path.is_symlink() or path.is_file()):
            folder.remove(home, path)
            removed.append(str(path.relative_to(home)))
            records.forget_origin(removed[-1])
    return removed


def _target(name: str, settings: Settings) -> Target:
    home, config_files = settings.models_path, _config_files(settings)
    named = [each for each in config_files if name in each.names]
    for config_file in (named or [each for each in config_files if each.path.stem == name and each.names])[
        -1:
    ]:
        if len(config_file.names) > 1 or config_file.path == settings.config_file:
            cause = f"{name!r} is an item of the list in {config_file.path}"
            raise YardError("conflict", cause, "Delete its lines there")
        paths = [path for source in config_file.sources for path in _files_of(source, settings, False)]
        _check_no_presets(config_file.names[0], settings)
        return Target(config_file.path.stem, config_file.path, tuple(paths), config_file.names[0])
    for spelling in (name, name.replace("/", "__")):
        if Records(home).model(spelling):
            config = home / config_name(spelling)
            return Target(spelling, config if config.exists() else None, ())
    model = Catalog(settings, quiet=True).find(name, wildcards=False)
    if name in (model.preset or model).config.get("aliases", ()) or model.preset:
        cause = f"{name!r} is only one of the `aliases` of a config"
        raise YardError("conflict", cause, f"Remove it there, or delete {(model.preset or model).name!r}")
    _check_no_presets(model.name, settings)
    weights = model.weights
    assert weights
    return Target(weights.name, None, (*split_parts(weights), Path(f"{weights}.json")))


def _check_no_presets(name: str, settings: Settings) -> None:
    if users := [preset for preset, record in derived.presets_of(name, settings).items() if not record]:
        cause = f"{name!r} is the base of {', '.join(map(repr, users))}"
        raise YardError("conflict", cause, "Delete its presets first, or give them another `base`")


def _remove(target: Target, settings: Settings) -> list[str]:
    home, records = settings.models_path, Records(settings.models_path)
    record = records.model(target.name)
    installed = [home / name for name in (*record.files, *record.texts)] if record else []
    if target.config:
        derived.detach_presets(target.model, settings)
        target.config.unlink(missing_ok=True)
    records.forget_model(target.name)
    removed = remove_unused([*target.files, *installed], settings)
    if not target.config and not record and not removed:
        raise YardError("conflict", f"Another model uses {target.name}", "Delete that model instead")
    return [target.config.name, *removed] if target.config else removed


def _config_files(settings: Settings) -> list[files.ConfigFile]:
    paths = [settings.models_path / name for name in files.list_folder(settings.models_path)[0]]
    paths += [settings.config_file] if settings.config_file else []
    return [files.read_config_file(path) for path in paths if path.is_file()]


def _files_of(source: Source, settings: Settings, with_templates: bool) -> list[Path]:
    built = build(source, settings)
    paths = list(built.files)
    if built.model:
        paths += [settings.models_path / download.filename for download in built.model.downloads]
    if with_templates:
        names = (value for key, value in built.parsed.values.items() if key.startswith("template."))
        paths += [settings.models_path / f"{name}.tmpl" for name in names if "{" not in str(name)]
    return paths
