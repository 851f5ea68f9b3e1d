"""The keys that the gateway applies to each request, which are all that a preset may set."""

from collections.abc import Iterable
from typing import Final

from backends.protocol import worker_pb2 as pb
from gateway.catalog.config import defaults, specs
from gateway.catalog.config.keys import KEYS
from gateway.catalog.config.options import read_preset_options
from gateway.catalog.config.parser import ParsedConfig
from gateway.catalog.model import RequestDefaults

_NAMING_KEYS: Final = frozenset(("name", "description", "disabled", "aliases", "base", "options"))
_DEFAULT_KEYS: Final = frozenset(
    (
        *("system_prompt", "reasoning_effort", "reasoning_budget"),
        *("reasoning.disable", "reasoning.disable_reasoning"),
        *(key for key, row in KEYS.items() if row.target.startswith("sampling.")),
    )
)


def may_set(keys: Iterable[str]) -> bool:
    return set(keys) <= _NAMING_KEYS | _DEFAULT_KEYS


def check_preset(parsed: ParsedConfig) -> None:
    """Reject each key that the base's worker has settled already."""
    base = parsed.values["base"]
    for key in [
        key for key in parsed.values if key not in _NAMING_KEYS | _DEFAULT_KEYS
    ] + read_preset_options(parsed):
        parsed.reject(
            key,
            f"it would need another worker, and a preset shares that of {base!r}",
            f"Set it in the config of {base!r}, or replace `base` with parameters.model",
        )
    defaults.limit_sampling(parsed)


def preset_defaults(parsed: ParsedConfig, prompt: pb.PromptSpec) -> RequestDefaults:
    """`prompt` is the base's."""
    own = pb.ModelSpec()
    specs.copy_values(own, parsed.values)
    text = own.prompt.system_prompt
    is_variable = chats_use_go(prompt) and reads_system_prompt(prompt)
    return RequestDefaults(own.sampling, text, is_variable, *_thinking(parsed))


def model_defaults(parsed: ParsedConfig, prompt: pb.PromptSpec) -> RequestDefaults:
    """The worker itself has a model's sampling, and the system prompt of its Go templates."""
    text = "" if chats_use_go(prompt) else prompt.system_prompt
    return RequestDefaults(pb.Sampling(), text, False, *_thinking(parsed))


def sets_defaults(parsed: ParsedConfig) -> bool:
    return not _DEFAULT_KEYS.isdisjoint(parsed.values)


def chats_use_go(prompt: pb.PromptSpec) -> bool:
    has_go = "chat" in prompt.templates or "chat_message" in prompt.templates or bool(prompt.roles)
    return has_go and not prompt.use_tokenizer_template


def reads_system_prompt(prompt: pb.PromptSpec) -> bool:
    return any("SystemPrompt" in each.source for each in prompt.templates.values())


def _thinking(parsed: ParsedConfig) -> tuple[bool | None, str, int | None]:
    """On or off, the effort, and the budget. Each of the three keys has a way to say off."""
    values = parsed.values
    disable = values.get("reasoning.disable", values.get("reasoning.disable_reasoning"))
    effort, budget = values.get("reasoning_effort", ""), values.get("reasoning_budget")
    if disable or effort == "none" or budget == 0:
        return False, "" if effort == "none" else effort, budget or None
    return None if disable is None else True, effort, budget
