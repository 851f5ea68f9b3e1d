"""From a recipe to a plan, with every path and URI checked."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gateway.catalog import Download, safe_paths
from gateway.catalog.check import check_config
from gateway.catalog.config.build import Source, build
from gateway.catalog.config.entries import ListedFile, fields_of
from gateway.catalog.config.parser import normal_key
from gateway.catalog.weights.gguf import split_parts
from gateway.errors import YardError
from gateway.gallery import folder
from gateway.gallery.progress import Progress, Report
from gateway.gallery.resolve import hub
from gateway.gallery.resolve.plan import Artifacts, File, Plan
from gateway.gallery.resolve.recipe import Recipe
from gateway.net import uris
from gateway.net.url_policy import OPERATOR, UrlPolicy
from gateway.settings import Settings


async def plan_for(recipe: Recipe, settings: Settings, report: Report) -> Plan:
    request = recipe.layers[-1].entry
    given = recipe.last("name") or str(fields_of(recipe.last("overrides") or {}).get("name") or "")
    if not given:
        raise YardError("invalid_request", "The model has no name", "Give it one", param="name")
    name = safe_paths.model_name(given)
    artifacts = Artifacts([_file(listed, policy, settings) for listed, policy in recipe.files()])
    base: dict[str, Any] = {}
    if repository := recipe.last("repository"):
        # An entry that sets mmproj has its own projector, or wants none.
        with_projector = "mmproj" not in fields_of(recipe.config(name))
        found = await _from_hub(repository, recipe.last("quantize") or "", name, settings, with_projector)
        if found.warning:
            report(Progress("warning", message=found.warning))
        artifacts.add(found.artifacts)
        base = found.config
    elif request.quantize:
        cause = f"{name} comes as ready-made files, so it cannot be quantised to {request.quantize}"
        raise YardError("invalid_request", cause, "Leave it out, or name a repository as owner/repo")
    plan = Plan(
        name, recipe.config(name, base), artifacts, recipe.templates(), stated_bytes=recipe.size_bytes()
    )
    for filename in plan.templates:
        safe_paths.data_path(settings.models_path, filename)
    if plan.config:
        await _add_config_downloads(plan, recipe, settings)
    elif not artifacts.files and not plan.templates:
        raise YardError("invalid_request", f"{name} brings neither a config nor a file", "Add overrides")
    return plan


async def artifacts_for(
    downloads: Sequence[Download], backend: str, policies: Mapping[str, UrlPolicy], settings: Settings
) -> Artifacts:
    """The files behind a config's `download_files` and URIs. Those not in `policies` are the operator's."""
    artifacts = Artifacts()
    for download in downloads:
        policy = policies.get(download.uri, OPERATOR)
        if reference := hub.parse(download.uri):
            artifacts.add(await _repository_as(download.filename, reference, settings))
        else:
            listed = ListedFile(download.filename, download.uri, download.sha256)
            artifacts.add(Artifacts([_file(listed, policy, settings)]))
    for file in list(artifacts.files):
        artifacts.add(Artifacts(list(_companions(file, backend))))
    return artifacts


def is_repository(download: Download) -> bool:
    return hub.parse(download.uri) is not None


async def _from_hub(
    text: str, quantize: str, name: str, settings: Settings, with_projector: bool
) -> hub.Weights:
    if not (reference := hub.parse(text)):
        raise YardError("invalid_request", f"{text[:200]!r} is not a repository", "Write it as owner/repo")
    if quantize and reference.tag not in ("", quantize.lower()):
        cause = f"Both {reference.tag} and {quantize} are asked for"
        raise YardError("invalid_request", cause, "Name one quantisation")
    reference = replace(reference, tag=reference.tag or quantize.lower())
    return await hub.weights(reference, name, settings, with_projector)


async def _repository_as(filename: str, reference: hub.Reference, settings: Settings) -> Artifacts:
    """A whole repository as the one file that a config expects."""
    filename = _checked_name(filename, settings)
    artifacts = (await hub.weights(reference, Path(filename).stem, settings)).artifacts
    if artifacts.conversions:
        return Artifacts([], [replace(artifacts.conversions[0], filename=filename, mmproj="")])
    if len(split_parts(Path(artifacts.files[0].filename))) > 1:
        cause = f"{reference.repository} is split into several files"
        raise YardError("invalid_request", cause, "Name the first one's URI, or use `llamayard pull`")
    return Artifacts([replace(artifacts.files[0], filename=filename)])


async def _add_config_downloads(plan: Plan, recipe: Recipe, settings: Settings) -> None:
    request, where = recipe.layers[-1], f"The config of {plan.name}"
    is_operator = request.policy.local_files
    # Only the operator's own overrides may name a file outside the models folder.
    untrusted = _without(plan.config, request.entry.overrides) if is_operator else plan.config
    if "backend" in plan.config:
        untrusted = untrusted | {"backend": plan.config["backend"]}
    built = await folder.in_thread(
        lambda: check_config(plan.config, where, settings, is_operator, plan.templates)
    )
    if is_operator:
        await folder.in_thread(lambda: _check_paths(untrusted, where, settings))
    # Every URI gets a policy, even one that is ignored now, since the weights may select another backend.
    plan.url_policies = {
        uri: layer.policy
        for layer in recipe.layers
        for uri in _uris_in([layer.entry.config, layer.entry.overrides])
    }
    if built.model:
        plan.artifacts.add(
            await artifacts_for(built.model.downloads, built.model.backend, plan.url_policies, settings)
        )


def _check_paths(config: dict[str, Any], where: str, settings: Settings) -> None:
    """Raise if a path leaves the models folder. Other errors are skipped, since `config` is incomplete."""
    trusted, confined = (
        build(Source(config, where, "model", is_partial=True, confined=each), settings).parsed.failures
        for each in (False, True)
    )
    for failure in confined:
        if str(failure) not in map(str, trusted):
            raise YardError("invalid_request", failure.cause, failure.remedy)


def _without(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    taken = fields_of(overrides)
    return {
        key: _without(value, taken[normal_key(key)]) if normal_key(key) in taken else value
        for key, value in config.items()
        if normal_key(key) not in taken
        or (isinstance(value, dict) and isinstance(taken[normal_key(key)], dict))
    }


def _uris_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _uris_in(child)
    elif isinstance(value, str):
        # An option is `name:value`.
        yield from filter(uris.is_uri, (value.strip(), value.partition(":")[2].strip()))


def _file(listed: ListedFile, policy: UrlPolicy, settings: Settings) -> File:
    filename, url = _checked_name(listed.filename, settings), uris.resolve(listed.uri, settings)
    return File(filename, url, policy, listed.sha256, listed.size_bytes)


def _checked_name(filename: str, settings: Settings) -> str:
    return str(safe_paths.data_path(settings.models_path, filename).relative_to(settings.models_path))


def _companions(file: File, backend: str) -> Iterator[File]:
    """The files that must be fetched with `file`: the other parts of a split GGUF, or a voice's JSON."""
    address, query = re.findall(r"^([^?]*)(.*)$", file.url, re.DOTALL)[0]
    parts, remote_parts = split_parts(Path(file.filename)), split_parts(Path(address))
    if len(parts) == len(remote_parts) > 1:
        for part, remote in zip(parts, remote_parts, strict=True):
            yield File(str(part), f"{address.rpartition('/')[0]}/{remote.name}{query}", file.policy)
    elif backend == "piper" and address.endswith(".onnx"):
        yield File(f"{file.filename}.json", f"{address}.json{query}", file.policy)
