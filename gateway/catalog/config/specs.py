"""Writes the values in effect into the message that a worker loads."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from backends.llama.cache_costs import CacheCosts
from backends.protocol import worker_pb2 as pb
from backends.sequences import default_ram_cache_bytes
from gateway.catalog.config.keys import KEYS
from gateway.catalog.config.locations import Locator
from gateway.settings import Settings


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys as the mappings that YAML writes."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *sections, leaf = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[leaf] = value
    return tree


def copy_values(spec: pb.ModelSpec, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if key not in KEYS or not (target := KEYS[key].target):
            continue
        section, _, name = target.rpartition(".")
        message = getattr(spec, section) if section else spec
        if isinstance(value, list):
            getattr(message, name).extend(value)
        elif isinstance(value, dict):
            getattr(message, name).update(value)
        else:
            setattr(message, name, value)
    spec.prompt.trim = values.get("overflow") == "trim"
    spec.prompt.n_keep = values.get("parameters.n_keep", 0)
    if function := nested(values).get("function"):
        spec.prompt.function_json = json.dumps(function)


def add_server_limits(spec: pb.ModelSpec, settings: Settings, costs: CacheCosts) -> None:
    spec.models_path = str(settings.models_path)
    spec.llama.max_image_pixels = settings.max_image_pixels
    cache = spec.llama.saved_cache
    cache.directory = str(settings.state_path / "prompt-cache")
    cache.disk_bytes = settings.prompt_cache_disk_bytes
    if settings.prompt_cache_ram_bytes is None:
        context_bytes = spec.llama.context_size * costs.token_bytes
        cache.ram_bytes = default_ram_cache_bytes(costs.sequence_bytes, context_bytes)
    else:
        cache.ram_bytes = settings.prompt_cache_ram_bytes
    if spec.backend == "llama" and "cache_ram" in spec.options:
        cache.ram_bytes = int(spec.options.pop("cache_ram")) * 1024**2


def add_companions(spec: pb.ModelSpec, locator: Locator, weights: Path | None) -> None:
    """The files that load beside the weights: projector, draft model and adapters."""
    parsed = locator.parsed
    values = parsed.values
    for key in ("mmproj", "draft_model"):
        if key in values and (path := locator.file(key, values[key])):
            setattr(spec.llama, key, str(path))
    adapters = []
    if "lora_adapter" in values:
        adapters.append(("lora_adapter", values["lora_adapter"], values.get("lora_scale", 1.0)))
    elif "lora_scale" in values:
        parsed.ignore("lora_scale", "lora_adapter is not set")
    names = values.get("lora_adapters", [])
    scales = values.get("lora_scales") or [1.0] * len(names)
    if len(scales) != len(names):
        parsed.reject("lora_scales", f"{len(scales)} scales for {len(names)} adapters", "Give one for each")
    adapters += [("lora_adapters", name, scale) for name, scale in zip(names, scales, strict=False)]
    for key, name, scale in adapters:
        if path := locator.file(key, name, beside=weights):
            spec.llama.adapters.add(path=str(path), scale=scale)
