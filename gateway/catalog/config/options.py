"""The `options` list: which backend reads which, and which of them name files."""

from collections.abc import Iterator
from typing import Final

from backends.media.options import DIFFUSION_FILES, HONOURED
from gateway.catalog.backends import Backend
from gateway.catalog.config import values
from gateway.catalog.config.keys import ALL_EXPERTS, KEYS
from gateway.catalog.config.locations import Locator
from gateway.catalog.config.parser import KeyStatus, ParsedConfig

_BUDGET_OPTIONS: Final = ("reasoning_budget", "enable_reasoning", "--reasoning-budget")
_DRAFT_LENGTH_OPTIONS: Final = ("spec_n_max", "draft_max", "--spec-draft-n-max", "--draft-max")
_SPEC_TYPE_OPTIONS: Final = ("spec_type", "speculative_type", "--spec-type")
# llama-server's kinds of draft that have a counterpart here. The n-gram kinds all mean the same.
_SPEC_TYPES: Final = (
    "none", "draft-mtp", "draft-simple", "ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod",
    "ngram-cache",
)  # fmt: skip
# Options that are another spelling of a key.
_AS_KEYS: Final[dict[str, tuple[str, values.Parser]]] = {
    "parallel": ("parallel", values.integer(1, 4096)),
    "n_parallel": ("parallel", values.integer(1, 4096)),
    **dict.fromkeys(_DRAFT_LENGTH_OPTIONS, ("n_draft", values.integer(1))),
    **dict.fromkeys(_BUDGET_OPTIONS, ("reasoning_budget", values.integer(-1))),
    **dict.fromkeys(("n_cpu_moe", "--n-cpu-moe", "-ncmoe"), ("n_cpu_moe", KEYS["n_cpu_moe"].parse)),
    **dict.fromkeys(
        ("cpu_moe", "--cpu-moe", "-cmoe"),
        ("n_cpu_moe", lambda value: ALL_EXPERTS if values.boolean(value) else None),
    ),
    "use_jinja": ("", values.boolean),
    # LocalAI has no key for this, but passes llama-server's flags on.
    **dict.fromkeys(("repack", "--repack"), ("repack", values.boolean)),
    **dict.fromkeys(("--no-repack", "-nr"), ("repack", lambda value: not values.boolean(value))),
}
_LLAMA: Final = {
    "n_ubatch": values.integer(1),
    "threads_batch": values.integer(1, 1024),
    "cache_ram": values.integer(0),
    "image_min_tokens": values.integer(1),
    "image_max_tokens": values.integer(1),
    "pooling": values.choice("mean", "cls", "last"),
    "split_mode": values.choice("none", "layer", "row"),
}
# By an option's name, or by its name and value.
_WHY_NOT: Final = {
    "cache_ram:-1": "saved prefixes always have a cap; see PROMPT_CACHE_RAM",
    "split_mode:row": "CUDA, ROCm, Vulkan and Metal cannot split rows, so the GPUs take whole layers",
    "pooling:none": "an embedding is always one vector for each input",
    "context_shift": "a full context ends the reply; see overflow",
    "cache_reuse": "every cached prefix is reused, whatever its length",
    "kv_unified": "all requests always share one KV pool",
    "swa_full": "a sliding-window layer always keeps one window for each sequence",
    "reasoning_format": "thinking always goes to reasoning_content",
    "spec_p_min": "drafting follows the measured cost of a step",
}


def read_options(locator: Locator, backend: Backend) -> dict[str, str]:
    """The options that are passed to the worker. Each gets a status of its own, as `options.NAME`."""
    parsed, options = locator.parsed, {}
    for key, name, value in _each_option(parsed):
        if not locator.allows(key, value):
            continue
        if backend.name == "llama" and backend.is_built_in:
            options.update(_llama_option(parsed, name, value))
        elif not backend.is_built_in:
            options[name] = value
        elif name not in HONOURED[backend.name]:
            parsed.ignore(key, f"the {backend.name} backend has no such option")
        elif name not in DIFFUSION_FILES:
            options[name] = value
        elif path := locator.file(key, value):
            options[name] = str(path)
    return options


def read_preset_options(parsed: ParsedConfig) -> list[str]:
    """Read the options that a preset may have, and return the keys of the others."""
    others = []
    for key, name, value in _each_option(parsed):
        if name in _BUDGET_OPTIONS:
            _llama_option(parsed, name, value)
        else:
            others.append(key)
    return others


def _each_option(parsed: ParsedConfig) -> Iterator[tuple[str, str, str]]:
    """The key, name and value of each option, which starts out as honoured."""
    for option in parsed.values.get("options", []):
        name, colon, value = (part.strip() for part in option.partition(":"))
        key = f"options.{name.lower()}"
        parsed.statuses[key] = KeyStatus(key, "honoured", line=parsed.line("options"))
        yield key, name.lower(), value if colon else "true"


def _llama_option(parsed: ParsedConfig, name: str, value: str) -> dict[str, str]:
    key, whole = f"options.{name}", f"{name}:{value.lower()}"
    if reason := _WHY_NOT.get(whole) or _WHY_NOT.get(name):
        parsed.ignore(key, reason)
        return {}
    if whole == "pooling:rank":
        parsed.default("reranking", True, parsed.place(key))
        return {}
    if name in _SPEC_TYPE_OPTIONS:
        return _spec_type(parsed, key, value)
    try:
        if name in _LLAMA:
            return {name: values.text(_LLAMA[name](value))}
        if name not in _AS_KEYS:
            parsed.ignore(key, "the llama backend has no such option")
            return {}
        same_key, parse = _AS_KEYS[name]
        result = parse(value)
    except ValueError as error:
        parsed.reject(key, f"{error}, not {value[:40]!r}", "Correct the value")
        return {}
    if same_key in parsed.values:
        parsed.ignore(key, f"{same_key} is set")
    elif same_key:
        parsed.default(same_key, result, parsed.place(key))
    elif not result:
        parsed.ignore(key, "a chat with no Go template always uses the Jinja one")
    return {}


def _spec_type(parsed: ParsedConfig, key: str, value: str) -> dict[str, str]:
    kinds = [kind.strip().replace("_", "-") for kind in value.lower().split(",")]
    if unknown := [kind for kind in kinds if kind not in _SPEC_TYPES]:
        parsed.ignore(key, f"drafts come from an MTP head, draft_model or n-grams, not {unknown[0][:40]!r}")
    elif set(kinds) != {"none"}:
        return {"spec_type": ",".join(kinds)}
    elif "speculation" in parsed.values:
        parsed.ignore(key, "speculation is set")
    else:
        parsed.default("speculation", False, parsed.place(key))
    return {}
