"""From one config, and the files that it names, to a Model."""

import hashlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from backends.prompt.thinking import thinking_in
from backends.protocol import worker_pb2 as pb
from gateway.catalog import backends
from gateway.catalog.backends import Backend
from gateway.catalog.config import defaults, http_backend, presets, specs
from gateway.catalog.config.keys import KEYS
from gateway.catalog.config.locations import Locator
from gateway.catalog.config.options import read_options
from gateway.catalog.config.parser import ParsedConfig, parse_config
from gateway.catalog.config.templates import find_templates
from gateway.catalog.config.vllm import read_vllm_keys
from gateway.catalog.model import Model, Preset
from gateway.catalog.watch import Watch, stamp
from gateway.catalog.weights import formats
from gateway.catalog.weights.gguf import GgufFacts
from gateway.catalog.weights.infill import can_infill
from gateway.errors import YardError
from gateway.settings import Settings


@dataclass(frozen=True)
class Source:
    """A config, and where it came from."""

    config: dict[str, Any]
    # The file, or the gallery entry, that messages name.
    where: str
    # The model's name if the config gives none.
    name: str
    path: Path | None = None
    # Changes with the config's text.
    digest: str = ""
    # Template files, by name, that an install would write.
    unwritten: Mapping[str, str] = field(default_factory=dict)
    # A gallery definition may leave the weights to the entries that use it.
    is_partial: bool = False
    # Every file that it names must lie in the models folder.
    confined: bool = False


@dataclass(frozen=True)
class Built:
    """`model` is None for a config that is wrong, for an alias and for a preset."""

    model: Model | None
    parsed: ParsedConfig
    # Stale once any file that went into this has changed.
    watch: Watch
    files: tuple[Path, ...] = ()


def build(source: Source, settings: Settings) -> Built:
    """Never raises for a fault in the config: `parsed.failures` has each one."""
    parsed, watch = parse_config(source.config, source.where), Watch()
    parsed.default("name", source.name, "file name")
    if "alias" in parsed.values:
        for key in parsed.values.keys() - {"name", "alias", "aliases", "description", "disabled"}:
            parsed.ignore(key, "an alias takes every setting from its target")
        return Built(None, parsed, watch)
    if "base" in parsed.values:
        presets.check_preset(parsed)
        return Built(None, parsed, watch)
    locator = Locator(parsed, settings.models_path, watch, source.confined)
    locator.add_downloads()
    backend, path = _backend_and_weights(locator, source, settings)
    model = _model(locator, source, backend, path, settings) if backend else None
    return Built(model, parsed, watch, tuple(locator.files))


def with_preset(base: Model, parsed: ParsedConfig, path: Path | None) -> Model:
    """The base as a preset's requests see it. Nothing that its worker was started with changes."""
    below = base.preset or base
    inherited = {key: value for key, value in below.config.items() if key not in ("aliases", "description")}
    own = specs.nested(parsed.values)
    config = inherited | own
    for key in inherited.keys() & own.keys():
        if isinstance(own[key], dict):
            config[key] = inherited[key] | own[key]
        elif isinstance(own[key], list):
            config[key] = inherited[key] + own[key]
    sources = {key: each for key, each in below.sources.items() if key.partition(".")[0] in config}
    warnings = (*parsed.warnings(), *base.preset_warnings)
    preset = Preset(own["name"], own["base"], path, config, sources | parsed.sources, warnings)
    layer = presets.preset_defaults(parsed, base.spec.prompt)
    return replace(base, preset=preset, defaults=(layer, *base.defaults))


def _backend_and_weights(
    locator: Locator, source: Source, settings: Settings
) -> tuple[Backend | None, Path | None]:
    parsed, backend = locator.parsed, None
    if "backend" in parsed.values:
        try:
            backend = backends.resolve(parsed.values["backend"], settings)
        except YardError as error:
            parsed.reject("backend", error.cause[0].lower() + error.cause[1:], error.remedy)
            # No backend will read the other keys, so none of them can be called honoured.
            parsed.statuses = {key: each for key, each in parsed.statuses.items() if each.status == "wrong"}
            parsed.failures.reverse()
            return None, locator.weights(None)
    if backend and backend.http:
        return backend, http_backend.weights(locator, backend, source.name)
    if "parameters.model" not in parsed.values and (not backend or backend.is_built_in):
        _find_unnamed_weights(locator, source)
    path = locator.weights(backend)
    if not backend:
        backend = backends.BUILT_IN[formats.backend_of(path) if path else "llama"]
        parsed.default("backend", backend.name, "weights file")
    if path and backend is backends.BUILT_IN["piper"]:
        locator.add(Path(f"{path}.json"))
    return backend, path


def _find_unnamed_weights(locator: Locator, source: Source) -> None:
    """As in LocalAI, a weights file with the model's name needs no `parameters.model`."""
    parsed, name = locator.parsed, locator.parsed.values.get("name", source.name)
    for candidate in (name, f"{name}.gguf"):
        if locator.watch.exists(locator.folder / candidate):
            parsed.default("parameters.model", candidate, "name")
            return
    if not source.is_partial and not parsed.failures:
        near = [
            key for key, meant in parsed.suggestions.items() if meant in ("parameters", "parameters.model")
        ]
        hint = f" (line {parsed.line(near[0])} has {near[0]})" if near and parsed.line(near[0]) else ""
        parsed.reject("parameters.model", f"no weights file is named{hint}", "Set model under parameters")


def _model(
    locator: Locator, source: Source, backend: Backend, path: Path | None, settings: Settings
) -> Model | None:
    parsed, values = locator.parsed, locator.parsed.values
    _ignore_other_backends_keys(parsed, backend)
    facts = formats.facts_of(path) if path and backend.name == "llama" and not backend.http else None
    if path:
        _check_weights(parsed, backend, path, facts)
    spec = pb.ModelSpec(
        name=values["name"],
        backend=backend.name,
        weights=str(path or ""),
        weights_name=values.get("parameters.model", ""),
        config_path=str(source.path or ""),
        external_target=backend.external_target,
        options=read_options(locator, backend),
    )
    if backend.external_target:
        spec.vllm.CopyFrom(read_vllm_keys(parsed, source.confined))
    if backend.http:
        http_backend.add_server(spec, backend, settings)
    defaults.fill(parsed, backend, facts, settings)
    specs.add_companions(spec, locator, path)
    _add_templates(spec, locator, source, backend, facts)
    _ignore_overruled_keys(parsed)
    if parsed.failures:
        return None
    specs.copy_values(spec, values)
    specs.add_server_limits(spec, settings, defaults.cache_costs(facts, spec.llama))
    # The operator's backend may take `parameters.model` for a name of its own.
    files = tuple(file for file in locator.files if backend.is_built_in or os.path.isfile(file))
    return Model(
        name=spec.name,
        backend=backend.name,
        entry=backend.entry,
        extra=backend.extra,
        path=source.path,
        weights=path if path in files else None,
        files=files,
        spec=spec,
        context_is_default=parsed.sources.get("context_size") in (defaults.DEFAULT, defaults.HEADER),
        max_context=defaults.max_context(parsed, facts),
        defaults=(presets.model_defaults(parsed, spec.prompt),),
        threads_are_default=parsed.sources.get("threads") == defaults.CPU_QUOTA,
        fingerprint=_fingerprint(source, spec, files),
        abilities=http_backend.abilities(parsed) if backend.http else _abilities(spec, backend, facts),
        facts=facts,
        keep_alive_s=values["keep_alive"],
        pinned=values.get("pinned", False),
        replicas=values["replicas"],
        downloads=tuple(locator.downloads),
        config=specs.nested({key: -1 if value == math.inf else value for key, value in values.items()}),
        sources={key: parsed.sources[key] for key in values},
        config_warnings=tuple(parsed.warnings()),
        file_warnings=tuple(_file_warnings(locator, files)),
    )


def _check_weights(parsed: ParsedConfig, backend: Backend, path: Path, facts: GgufFacts | None) -> None:
    """Report the errors that show only when the config is compared with its weights file."""
    if facts and formats.is_accessory(facts):
        key = "mmproj" if formats.is_projector(facts) else "lora_adapter"
        parsed.reject("parameters.model", f"{path} only adds to a model", f"Name it in a model's {key}")
    if backend.dropped and path.suffix.lower() != ".gguf" and not facts:
        cause = f"llama.cpp has dropped the {backend.dropped} architecture"
        if old_format := formats.old_format(path):
            parsed.reject("backend", f"{path} is {old_format}, and {cause}", "Use a newer model, as GGUF")
        else:
            parsed.notes.append(f"{parsed.place('backend')}: {cause}; only a newer GGUF model will load")


def _ignore_other_backends_keys(parsed: ParsedConfig, backend: Backend) -> None:
    if backend.http:
        http_backend.ignore_unused_keys(parsed, backend)
    for key in list(parsed.values):
        if backend.is_built_in and KEYS[key].backends and backend.name not in KEYS[key].backends:
            parsed.ignore(key, f"the {backend.name} backend does not use it")


def _ignore_overruled_keys(parsed: ParsedConfig) -> None:
    """Mark as ignored the keys that have no effect because of another key's value."""
    values = parsed.values
    if values.get("parameters.n_keep", 0) < 0:
        parsed.ignore("parameters.n_keep", "keeping the whole prompt is what overflow: error does")
    if values.get("template.use_tokenizer_template"):
        for key in values.keys() & {
            *("roles", "template.chat", "template.chat_message", "template.function", "template.multimodal"),
            "template.join_chat_messages_by_character",
        }:
            parsed.ignore(key, "chats use the Jinja template; see template.use_tokenizer_template")
    else:
        for key in values.keys() & {"template.jinja", "template.ollama"}:
            parsed.ignore(key, "template.use_tokenizer_template is false")


def _add_templates(
    spec: pb.ModelSpec, locator: Locator, source: Source, backend: Backend, facts: GgufFacts | None
) -> None:
    if backend.http or (backend.is_built_in and backend.name != "llama"):
        return
    templates = find_templates(locator, source.unwritten)
    for kind, template in templates.items():
        (spec.prompt.jinja if kind == "jinja" else spec.prompt.templates[kind]).CopyFrom(template)
    has_go = bool(templates.keys() & {"chat", "chat_message", "completion", "edit"})
    lacks_jinja = facts is not None and "tokenizer.chat_template" not in facts.metadata
    has_only_roles = lacks_jinja and "roles" in locator.parsed.values
    use_jinja = "jinja" in templates or not (has_go or has_only_roles or backend.external_target)
    locator.parsed.default("template.use_tokenizer_template", use_jinja, defaults.DEFAULT)
    values = locator.parsed.values
    has_go_chat = bool(templates.keys() & {"chat", "chat_message"}) or "roles" in values
    is_unread = has_go_chat and not values["template.use_tokenizer_template"]
    is_unread = is_unread and not presets.reads_system_prompt(spec.prompt)
    if "system_prompt" in values and is_unread and not source.is_partial:
        locator.parsed.ignore("system_prompt", "no Go template reads .SystemPrompt; send a system message")


def _abilities(spec: pb.ModelSpec, backend: Backend, facts: GgufFacts | None) -> frozenset[str]:
    if backend.name != "llama" or not backend.is_built_in:
        return backend.abilities
    only_embeds = spec.llama.embeddings and (facts is None or formats.is_embedder(facts))
    if spec.llama.reranking or only_embeds:
        return frozenset(("rerank" if spec.llama.reranking else "embeddings", "tokenize"))
    metadata = facts.metadata if facts else {}
    jinja = spec.prompt.jinja.source or str(metadata.get("tokenizer.chat_template", ""))
    overridden = (override.partition("=")[0] for override in spec.llama.overrides)
    optional = {
        "tools": True,
        "embeddings": spec.llama.embeddings,
        "vision": bool(spec.llama.mmproj),
        "thinking": _can_think(jinja),
        "infill": can_infill({*metadata, *overridden}, facts.infill_roles if facts else ()),
    }
    return backend.abilities | {ability for ability, present in optional.items() if present}


def _can_think(jinja: str) -> bool:
    # The worker finds other markers by rendering the template, which the gateway does not do.
    signs = ("thinking", "reasoning_content", "<|think|>", "<|channel|>", ".Think")
    return thinking_in(jinja) is not None or any(sign in jinja for sign in signs)


def _file_warnings(locator: Locator, files: tuple[Path, ...]) -> list[str]:
    coming = {locator.folder / download.filename for download in locator.downloads}
    problems = (formats.problem(file) for file in files if os.path.exists(file) or file not in coming)
    return list(dict.fromkeys(str(problem) for problem in problems if problem))


def _fingerprint(source: Source, spec: pb.ModelSpec, files: tuple[Path, ...]) -> str:
    # A file's change time is left out: chmod or a backup moves it, and that is no reason to load again.
    stamps = [(stamp(file) or ())[:3] for file in files]
    facts = repr((source.digest, stamps)).encode()
    return hashlib.sha256(facts + spec.SerializeToString(deterministic=True)).hexdigest()[:32]
