"""An install from its request to its config, and the fetching of what a config names."""

from dataclasses import asdict
from functools import partial
from typing import Final

from gateway.catalog import Catalog, Model
from gateway.catalog.config.entries import Entry
from gateway.errors import YardError
from gateway.gallery import folder
from gateway.gallery.folder import in_thread
from gateway.gallery.install import removal, texts
from gateway.gallery.install.lock import exclusive
from gateway.gallery.install.manifest import Record, Records
from gateway.gallery.install.staging import Staging
from gateway.gallery.progress import Progress, Report
from gateway.gallery.resolve import planner, recipe
from gateway.gallery.resolve.compatibility import CompatibilityChecker
from gateway.gallery.resolve.documents import Documents
from gateway.gallery.resolve.plan import Plan
from gateway.net.url_policy import UrlPolicy
from gateway.settings import Settings
from gateway.units import format_bytes

_RUNS: Final = {True: "runs here", False: "does not run here as it is", None: "may not run here"}


class Installer:
    def __init__(self, settings: Settings) -> None:
        self.documents = Documents(settings)
        self._settings = settings
        self._folder, self._records = settings.models_path, Records(settings.models_path)

    def installed_by(self, request: Entry) -> str | None:
        """The model that an identical request installed, if its files are still there. It uses no network."""
        digest = request.digest()
        records = (record for record in self._records.models() if digest in record.requests)
        return next((record.name for record in records if self._records.is_complete(record)), None)

    async def install(
        self, request: Entry, policy: UrlPolicy, report: Report, force: bool = False, is_preload: bool = False
    ) -> str:
        """Return the model's name. `force` replaces files that the user wrote or edited."""
        report(Progress("resolving"))
        settings = self._settings
        found = await recipe.of_request(request, policy, self.documents.latest, settings, report)
        checker, filenames = CompatibilityChecker(settings), [file.filename for file, _ in found.files()]
        compatibility = await in_thread(lambda: checker.check(found.config("model"), filenames, 0))
        if is_preload and compatibility.is_config_usable:
            # A refusal would be repeated, over the network, at every start of an old compose file.
            found = found.without_files()
            report(Progress("warning", message="Only its config is installed; its files would be of no use"))
        elif compatibility.is_unfixable:
            cause = f"{found.last('name')} cannot run here, so nothing was downloaded. {compatibility.cause}"
            raise YardError("unsupported_operation", cause, compatibility.remedy)
        plan = await planner.plan_for(found, settings, report)
        for key in dict.fromkeys(key for layer in found.layers for key in layer.entry.ignored):
            message = f"The entry's key {key} is ignored; a config's keys belong under overrides"
            report(Progress("warning", message=message))
        waiting = partial(report, Progress("waiting", plan.name))
        with folder.file_errors_explained(self._folder):
            async with exclusive(self._folder, f"the model {plan.name}", waiting):
                await self._run_plan(plan, request, checker, report, force)
        for warning in await in_thread(lambda: self._warnings(plan)):
            report(Progress("warning", message=warning))
        report(Progress("done", plan.name))
        return plan.name

    async def fetch_for(self, model: Model, report: Report) -> None:
        """Download the files that a config names by URI."""
        record = self._records.model(model.path.stem) if model.path else None
        policies = record.url_policies() if record else {}
        # A repository is listed over the network, which a file that is there does not need.
        downloads = [
            download
            for download in model.downloads
            if not (planner.is_repository(download) and (self._folder / download.filename).is_file())
        ]
        artifacts = await planner.artifacts_for(downloads, model.backend, policies, self._settings)
        staging = Staging(artifacts, self._settings, report)
        with folder.file_errors_explained(self._folder):
            await staging.find_missing()
            async with staging.locked():
                await staging.stage()
                await in_thread(staging.commit)

    async def _run_plan(
        self, plan: Plan, request: Entry, checker: CompatibilityChecker, report: Report, force: bool
    ) -> None:
        before = self._records.model(plan.name)
        staging = Staging(plan.artifacts, self._settings, report)
        await staging.find_missing(redo=force)
        if not force:
            await in_thread(lambda: self._refuse_clashes(plan, staging))
        await self._report_compatibility(plan, staging, checker, report)
        async with staging.locked():
            await staging.stage()
            report(Progress("writing", plan.name))
            kept = await in_thread(lambda: self._commit(plan, request, staging, before, force))
        for filename in kept:
            message = (
                f"{filename} differs from the entry's and was kept; `llamayard pull --force` replaces it"
            )
            report(Progress("warning", message=message))

    def _refuse_clashes(self, plan: Plan, staging: Staging) -> None:
        """An install replaces its own files and damaged ones, but never another model's."""
        for filename in staging.replaced():
            origin = self._records.origin(filename)
            is_damaged = origin and not self._records.is_untouched(origin)
            if not is_damaged and (other := self._other_user(filename, plan.name)):
                cause = f"The model {other!r} has another file by the name {filename}"
                raise YardError("conflict", cause, "Delete that model or that file first")
        generated = [file.filename for file in staging.missing.files if file.is_name_generated]
        if not (self._folder / texts.config_name(plan.name)).exists():
            generated += [name for conversion in plan.artifacts.conversions for name in conversion.filenames]
        for filename in generated:
            if (self._folder / filename).exists() and not self._records.origin(filename):
                cause = f"{self._folder / filename} exists already, and was not installed from here"
                raise YardError("conflict", cause, "Choose another name, or replace it with --force")

    def _other_user(self, filename: str, name: str) -> str | None:
        users = [record.name for record in self._records.models() if filename in record.files]
        for model in Catalog(self._settings, quiet=True).models():
            if model.path and not model.alias_of and self._folder / filename in model.files:
                users.append(model.path.stem)
        return next((user for user in users if user != name), None)

    async def _report_compatibility(
        self, plan: Plan, staging: Staging, checker: CompatibilityChecker, report: Report
    ) -> None:
        """Say whether it runs and fits, while nothing has been downloaded."""
        sizes = await staging.sizes()
        is_untouched = len(staging.missing.filenames) == len(plan.artifacts.filenames)
        is_untouched = is_untouched and not sizes.cached_bytes
        weights_bytes = sizes.weights_bytes or plan.stated_bytes
        folder.require_space(self._folder, sizes.disk_bytes or (plan.stated_bytes if is_untouched else 0))
        compatibility = await in_thread(
            lambda: checker.check(plan.config, plan.artifacts.filenames, weights_bytes)
        )
        facts = [f"{plan.name} {_RUNS[compatibility.runs_here]}"]
        if sizes.download_bytes:
            free = format_bytes(folder.free_bytes(self._folder))
            facts.append(f"{format_bytes(sizes.download_bytes)} to download, with {free} of disk free")
        elif staging.missing.files and not sizes.cached_bytes:
            facts.append("its size is not known")
        if sizes.cached_bytes:
            facts.append(f"{format_bytes(sizes.cached_bytes)} comes from the Hugging Face cache")
        if weights_bytes:
            memory = format_bytes(checker.memory_bytes)
            facts.append(f"its weights alone take {format_bytes(weights_bytes)} of {memory} of memory")
        report(Progress("checked", plan.name, total_bytes=sizes.download_bytes, message="; ".join(facts)))
        if not compatibility.runs_here:
            report(Progress("warning", message=compatibility.reason))

    def _commit(
        self, plan: Plan, request: Entry, staging: Staging, before: Record | None, force: bool
    ) -> list[str]:
        """Move the files into place, then write the config. Return the texts that were left as they are."""
        prepared = texts.prepare(plan, self._folder, before, force)
        staging.commit()
        origins = filter(None, map(self._records.origin, plan.artifacts.filenames))
        files = [*plan.artifacts.filenames, *(member for origin in origins for member in origin.members)]
        policies = {uri: asdict(policy) for uri, policy in plan.url_policies.items()}
        requests = [request.digest()]
        if before and texts.config_name(plan.name) in prepared.kept:
            # The user's config may still name what the last install brought.
            files += [name for name in before.files if (self._folder / name).is_file()]
            policies = before.reaches | policies
        if before and not staging.missing.filenames and before.texts == prepared.digests:
            requests += before.requests
        unique_files, unique_requests = list(dict.fromkeys(files)), list(dict.fromkeys(requests))
        self._records.save_model(Record(plan.name, unique_requests, unique_files, prepared.digests, policies))
        prepared.write(self._folder)
        if stale := [name for name in (before.files if before else ()) if name not in files]:
            removal.remove_unused([self._folder / name for name in stale], self._settings)
        return prepared.kept

    def _warnings(self, plan: Plan) -> list[str]:
        """The warnings that can be found only once the files are in place."""
        if not plan.config:
            return []
        try:
            return list(Catalog(self._settings, quiet=True).find(plan.name).warnings)
        except YardError as error:
            return [str(error)]
