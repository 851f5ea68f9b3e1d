"""Validates configs, folders and gallery files. It reads no more of any weights than their header."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from backends.protocol import worker_pb2 as pb
from gateway.catalog import yaml
from gateway.catalog.config import files, templates
from gateway.catalog.config.build import Built, Source, build
from gateway.catalog.config.gallery_files import build_entries
from gateway.catalog.config.parser import KeyStatus, ParsedConfig
from gateway.catalog.folder import Catalog
from gateway.catalog.tool_format import tool_format_warnings
from gateway.catalog.watch import read_small
from gateway.catalog.weights import formats, video
from gateway.errors import YardError
from gateway.files import decode_text
from gateway.settings import Settings

# What is unchecked has no error, but a part of it could not be read.
Status = Literal["ok", "wrong", "unchecked"]


@dataclass(frozen=True)
class CheckedModel:
    name: str
    status: Status
    keys: list[KeyStatus]

    @property
    def ok(self) -> bool:
        return self.status == "ok"


@dataclass
class Report:
    """What one file holds."""

    path: Path
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    models: list[CheckedModel] = field(default_factory=list)
    # Those of `warnings` that only repeat the status of a key in `models`.
    key_warnings: set[str] = field(default_factory=set)
    # There was nothing in it that a check understands.
    is_skipped: bool = False

    @property
    def status(self) -> Status:
        if self.errors:
            return "wrong"
        return "unchecked" if self.is_skipped or not all(model.ok for model in self.models) else "ok"

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def checked_anything(self) -> bool:
        return self.status != "unchecked" or any(model.ok for model in self.models)


def check_config(
    config: dict[str, Any],
    where: str,
    settings: Settings,
    trusted: bool,
    templates: Mapping[str, str] | None = None,
) -> Built:
    """Refuse a config before it is installed, by raising YardError with its first fault.

    `templates` are the files that will be written with it. Unless the operator sent it, every file that it
    names must lie in the models folder.
    """
    source = Source(config, where, "model", unwritten=templates or {}, is_partial=True, confined=not trusted)
    built = build(source, settings)
    for failure in built.parsed.failures:
        raise YardError("invalid_request", failure.cause, failure.remedy)
    return built


def check_paths(paths: Iterable[Path], settings: Settings, models_path: Path | None = None) -> list[Report]:
    """A report for each file. A config's paths start at `models_path`, or else at its own folder."""
    reports = []
    for path in paths:
        if os.path.isdir(path):
            reports += _check_folder(path, settings)
        elif path == settings.models_path and not os.path.lexists(path):
            error = (
                f"The models folder {path} does not exist. Name a PATH, or choose another with MODELS_PATH."
            )
            reports.append(Report(path, [error]))
        else:
            is_listed = path.absolute() == settings.config_file
            folder = models_path or (settings.models_path if is_listed else path.parent)
            reports.append(_check_file(path, replace(settings, models_path=folder.absolute()))[0])
    return reports


def _check_folder(folder: Path, settings: Settings) -> list[Report]:
    if not os.access(folder, os.R_OK | os.X_OK):
        return [Report(folder, [f"{folder}: cannot read the folder. Check its permissions."])]
    settings = replace(settings, models_path=folder.absolute())
    config_names, other_names = files.list_folder(folder)
    reports, used, owners = [], set(), dict[str, str]()
    for name in config_names:
        report, named_files = _check_file(folder / name, settings)
        reports.append(report)
        used.update(named_files)
        for model in report.models if named_files else ():
            if owners.setdefault(model.name, name) != name:
                report.warnings.append(
                    f"{report.path}: replaces the model {model.name!r} of {owners[model.name]}"
                )
    loose = [name for name in other_names if name.lower().endswith(formats.SUFFIXES)]
    reports += [_check_weights(folder / name) for name in loose if settings.models_path / name not in used]
    note = f"{folder} holds no config and no weights. Name another folder, or set MODELS_PATH"
    return reports or [Report(folder, warnings=[note], is_skipped=True)]


def _check_file(path: Path, settings: Settings) -> tuple[Report, set[Path]]:
    """The report, and the files that the configs in `path` name."""
    if path.name.lower().endswith(formats.SUFFIXES):
        return _check_weights(path), set()
    report, used = Report(path), set[Path]()
    try:
        data = read_small(path)
        if path.suffix.lower() == ".tmpl":
            report.warnings += templates.check_go_template(
                pb.Template(source=decode_text(data), file=str(path), first_line=1)
            )
        elif files.is_gallery(document := yaml.load_located(data, path)):
            for built in build_entries(document, path, settings):
                _add_model(report, built, [], [])
        else:
            for source in files.sources_in(document, path):
                built = build(source, settings)
                _add_model(report, built, *_faults_on_disk(built, settings))
                used.update(built.files)
            if not report.models:
                report.warnings.append(f"{path} holds no config")
                report.is_skipped = True
    except YardError as error:
        report.errors.append(str(error))
    # Many entries of an index share one definition, and so its faults.
    report.errors, report.warnings = list(dict.fromkeys(report.errors)), list(dict.fromkeys(report.warnings))
    return report, used


def _add_model(report: Report, built: Built, more_errors: list[str], more_warnings: list[str]) -> None:
    parsed = built.parsed
    if built.model and built.model.backend == "diffusion":
        _reject_video(parsed, built.model.weights)
    errors = [*map(str, parsed.failures), *more_errors]
    report.errors += errors
    report.warnings += parsed.warnings() + more_warnings
    report.key_warnings.update(parsed.key_warnings())
    status: Status = "wrong" if errors else "unchecked" if parsed.is_incomplete else "ok"
    report.models.append(CheckedModel(parsed.values["name"], status, list(parsed.statuses.values())))


def _reject_video(parsed: ParsedConfig, weights: Path | None) -> None:
    usecases = parsed.values.get("known_usecases", ())
    if "video" in usecases and "image" not in usecases:
        parsed.reject("known_usecases", f"this is {video.CAUSE}", video.REMEDY)
    elif weights and video.is_video(weights):
        parsed.reject("parameters.model", f"this is {video.CAUSE}", video.REMEDY)


def _faults_on_disk(built: Built, settings: Settings) -> tuple[list[str], list[str]]:
    """Errors for files that cannot load; warnings for missing ones, and for aliases that lead elsewhere.

    A `base` that leads to no model is added to the config's own failures.
    """
    parsed, errors, warnings = built.parsed, [], []
    catalog = Catalog(settings, quiet=True)
    for alias in parsed.values.get("aliases", ()):
        if (owner := catalog.alias_owner(alias)) not in (None, parsed.values["name"]):
            warnings.append(f"{parsed.place('aliases')}: aliases: requests for {alias!r} go to {owner!r}")
    if "base" in parsed.values and not parsed.failures:
        try:
            catalog.follow(built)
        except YardError as error:
            parsed.fail("base", error, error.cause.partition("base: ")[2] or error.cause)
    if target := parsed.values.get("alias"):
        try:
            catalog.find(target, wildcards=False)
        except YardError as error:
            warnings.append(f"{parsed.place('alias')}: alias: {error}")
    if not built.model:
        return [], warnings
    coming = {settings.models_path / download.filename for download in built.model.downloads}
    for file in built.model.files:
        if not os.path.exists(file) and file.name != formats.NCNN_FOLDER:
            fate = "will be downloaded" if file in coming else "is missing"
            warnings.append(f"{parsed.where}: {file} {fate}")
        elif problem := formats.problem(file):
            errors.append(f"{parsed.where}: {problem}")
    if built.model.backend == "llama" and "tools" in built.model.abilities:
        warnings += tool_format_warnings(parsed.where, built.model.spec, built.model.facts)
    return errors, warnings


def _check_weights(path: Path) -> Report:
    problem = formats.problem(path)
    if problem:
        return Report(path, [str(problem)])
    facts, is_diffusion = formats.facts_of(path), formats.backend_of(path) == "diffusion"
    if is_diffusion and video.is_video(path):
        return Report(path, [f"{path} is {video.CAUSE}. {video.REMEDY}."])
    if facts is None and not files.is_listed(path):
        note = f"{path}: not checked, as only a load can tell whether a file of this kind works"
        return Report(path, warnings=[note], is_skipped=True)
    chats = facts is not None and not formats.is_embedder(facts)
    return Report(path, warnings=tool_format_warnings(str(path), pb.ModelSpec(), facts) if chats else [])
