"""Links a model's files into the models folder, and writes its config."""

import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from backends.convert import support
from gateway.catalog import Catalog, safe_paths
from gateway.catalog.check import check_config
from gateway.catalog.config import specs
from gateway.catalog.config.entries import Entry, merged_config
from gateway.catalog.weights import formats
from gateway.catalog.weights.gguf import part_names
from gateway.errors import YardError
from gateway.gallery import folder
from gateway.gallery.folder import in_thread
from gateway.gallery.imports import folders
from gateway.gallery.imports.probe import llama_refusal
from gateway.gallery.imports.source import Importable
from gateway.gallery.install import derived, removal, texts
from gateway.gallery.install.convert import run_converter
from gateway.gallery.install.lock import exclusive
from gateway.gallery.install.manifest import Record, Records, digest
from gateway.gallery.ollama import names
from gateway.gallery.progress import Progress, Report
from gateway.gallery.resolve.plan import Artifacts, Plan
from gateway.settings import Settings


async def install(
    source: Importable, settings: Settings, report: Report, name: str = "", force: bool = False
) -> str:
    """Return the model's name. `force` replaces another model of that name, or an edited config."""
    name = names.untagged((name or source.model_name).strip())
    # The name itself is checked too, since making it safe would hide that it spells a path.
    safe_paths.model_name(name)
    job = _Import(source, name, safe_paths.model_name(names.file_safe(name)), settings, report)
    if problem := await in_thread(source.problem):
        raise problem
    with folder.file_errors_explained(settings.models_path):
        waiting = partial(report, Progress("waiting", name))
        async with exclusive(settings.models_path, f"the model {job.stem}", waiting):
            await job.run(force)
    report(Progress("done", name))
    return name


class _Import:
    def __init__(self, source: Importable, name: str, stem: str, settings: Settings, report: Report) -> None:
        self.stem = stem
        self._source, self._name, self._settings, self._report = source, name, settings, report
        self._home, self._records = settings.models_path, Records(settings.models_path)
        # The files get their final names here first, since llama.cpp finds a split file's parts by name.
        self._work_dir = self._home / folder.OWN_FOLDER / "work" / digest(f"import {stem}")[:32]

    async def run(self, force: bool) -> None:
        before = self._records.model(self.stem)
        await in_thread(self._source.prefer_own_template)
        await in_thread(lambda: self._refuse_clash(before, force))
        shutil.rmtree(self._work_dir, ignore_errors=True)
        self._work_dir.mkdir(parents=True)
        try:
            values = await self._convert() if self._source.checkpoint else self._link_weights()
            if values:
                await self._check_loads(self._work_dir / values["parameters.model"])
            values |= self._link_companions()
            self._report(Progress("writing", self._name))
            warnings = await in_thread(lambda: self._commit(specs.nested(values), before, force))
        finally:
            shutil.rmtree(self._work_dir, ignore_errors=True)
        for warning in dict.fromkeys([*self._source.warnings, *warnings]):
            self._report(Progress("warning", message=warning))

    def _refuse_clash(self, before: Record | None, force: bool) -> None:
        """Without `force`, it replaces only an unedited model that has the same source or is the source."""
        config, catalog = self._home / texts.config_name(self.stem), Catalog(self._settings, quiet=True)
        for other in ((model.preset or model).name for model in catalog.models()):
            # `a:1` and `a-1` would share a file, and Ollama's clients cannot tell `A` from `a`.
            if other != self._name and names.file_safe(other).casefold() == self.stem.casefold():
                cause = f"The name {self._name!r} is too much like that of the model {other!r}"
                raise YardError("conflict", cause, "Choose another")
        for spelling in (self._name, self.stem):
            try:
                model = catalog.find(spelling, wildcards=False)
            except YardError:
                continue
            if (path := (model.preset or model).path or model.weights) != config:
                raise YardError("conflict", f"The name {self._name!r} is taken by {path}", "Choose another")
        if force or not os.path.lexists(config):
            return
        remedy = "Choose another name, or delete that model first"
        if not before or not (self._source.digest in before.requests or self._source.base == self._name):
            cause = f"{self._source.name} would replace another model named {self._name!r}"
            raise YardError("conflict", cause, remedy)
        if not self._records.is_unedited(before):
            raise YardError("conflict", f"{config} has been edited, and was kept", remedy)

    def _refuse_overwriting(self, filenames: list[str], force: bool) -> None:
        # A model that was renamed still has the files of its old name.
        owners = {name: record.name for record in self._records.models() for name in record.files}
        for filename in filenames:
            path = self._home / filename
            if not path.exists() or (path.is_symlink() and path.samefile(self._work_dir / filename)):
                continue
            if filename in owners:
                raise YardError(
                    "conflict", f"The model {owners[filename]!r} uses {path}", "Choose another name"
                )
            if not (force or path.is_symlink()):
                cause = f"{path} exists already, and was not installed from here"
                raise YardError("conflict", cause, "Choose another name")

    def _link(self, filename: str, target: Path) -> str:
        # A snapshot of the Hugging Face cache is itself a link, and goes before the blob that it names.
        (self._work_dir / filename).symlink_to(os.path.realpath(target))
        return filename

    def _link_weights(self) -> dict[str, Any]:
        if not (parts := self._source.weights):
            return {}
        suffix = parts[0].suffix.lower() if parts[0].suffix.lower() in formats.SUFFIXES else ".gguf"
        first, *_ = map(self._link, part_names(f"{self.stem}.link", len(parts), suffix), parts)
        if os.path.isfile(voice_config := f"{parts[0]}.json"):
            self._link(f"{first}.json", Path(voice_config))
        return {"parameters.model": first}

    def _link_companions(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, paths in self._source.companions.items():
            if key == "lora_adapters":
                values[key] = [self._link(f"{self.stem}.link.lora{n}.gguf", p) for n, p in enumerate(paths)]
            else:
                values[key] = self._link(f"{self.stem}.link.{key}.gguf", paths[0])
        return values

    async def _convert(self) -> dict[str, Any]:
        assert self._source.checkpoint
        family = support.family(folders.checkpoint_config(self._source.checkpoint))
        # whisper.cpp's format is not GGUF.
        values = {"parameters.model": f"{self.stem}.f16.{'bin' if family == 'whisper' else 'gguf'}"}
        values |= {"mmproj": f"{self.stem}.f16.mmproj.gguf"} if family == "smolvlm" else {}
        await run_converter(
            self._source.checkpoint,
            self._work_dir / values["parameters.model"],
            mmproj=self._work_dir / values["mmproj"] if "mmproj" in values else None,
            on_progress=lambda phase, part: self._report(Progress(phase, self._name, fraction=part)),
        )
        return values

    async def _check_loads(self, weights: Path) -> None:
        """Have llama.cpp read the header: Ollama's engine accepts files that llama.cpp does not."""
        if not (facts := await in_thread(lambda: formats.facts_of(weights))):
            return
        if formats.is_accessory(facts):
            cause = f"{self._source.name} is a projector or an adapter, which only adds to a model"
            raise YardError("invalid_request", cause, "Import the model itself")
        if self._source.checkpoint or formats.backend_of(weights) != "llama":
            return
        self._report(Progress("verifying", self._name))
        try:
            refusal = await llama_refusal(weights, self._settings.load_timeout_s)
        except YardError as error:
            self._report(Progress("warning", message=str(error)))
            return
        if refusal:
            cause, remedy = refusal[0].replace(str(weights), str(self._source.weights[0])), refusal[1]
            if self._source.weights[0].name.startswith("sha256-"):
                remedy = (
                    f"Ollama's own engine loads files that llama.cpp cannot. {formats.OLLAMA_ONLY_REMEDY}"
                )
            raise YardError("unsupported_operation", cause, remedy)

    def _commit(self, own_keys: dict[str, Any], before: Record | None, force: bool) -> list[str]:
        """Move the files into place, then write the config. Return its warnings."""
        source, settings = self._source, self._settings
        config = merged_config([Entry(config=own_keys), Entry(config=source.config)], self._name)
        reaches = {}
        if source.base:
            config = derived.derived_config(self._name, source.base, config, settings)
            # A URI that a client gave the base must not become the operator's in a copy of its config.
            path = Catalog(settings, quiet=True).find(source.base).path
            reaches = theirs.reaches if path and (theirs := self._records.model(path.stem)) else {}
        check_config(config, f"The config of {self._name}", settings, trusted=True)
        files = sorted(os.listdir(self._work_dir))
        self._refuse_overwriting([name for name in files if not (before and name in before.files)], force)
        prepared = texts.prepare(Plan(self.stem, config, Artifacts()), self._home, before, force=True)
        record = Record(self.stem, [source.digest], files, prepared.digests, reaches)
        if before and source.base:
            derived.detach_presets(self._name, settings)
            if source.base == self._name:
                # It is still the model that was pulled or imported, and keeps its files.
                kept = list(dict.fromkeys([*before.files, *files]))
                record = replace(before, files=kept, texts=before.texts | prepared.digests)
        for filename in files:
            (self._work_dir / filename).replace(self._home / filename)
        self._records.save_model(record)
        prepared.write(self._home)
        if stale := [name for name in (before.files if before else ()) if name not in record.files]:
            removal.remove_unused([self._home / name for name in stale], settings)
        try:
            model = Catalog(settings, quiet=True).find(self._name)
        except YardError as error:
            return [str(error)]
        return list(model.preset_warnings if model.preset else model.warnings)
