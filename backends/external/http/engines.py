"""What each kind of server takes beyond OpenAI's API. Servers drop a field that they do not know silently."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final


@dataclass(frozen=True)
class Engine:
    # The fields of `pb.Sampling` that it takes, each with its own name for it.
    sampling: Mapping[str, str]
    # What makes it report token counts before the end, which a cancelled request is charged by.
    progress_fields: Mapping[str, object] = field(default_factory=dict)
    # It takes `chat_template_kwargs`, `continue_final_message` and the thinking of earlier messages.
    renders_templates: bool = False
    budget_field: str = ""
    # Without it, each choice is a request of its own.
    takes_n: bool = False
    # It takes llama-server's `grammar`, `json_schema`, `lora` and `samplers`.
    has_llama_fields: bool = False


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_OPENAI: Final = _same(
    "max_tokens",
    "temperature",
    "top_p",
    "frequency_penalty",
    "presence_penalty",
    "seed",
    "stop",
    "logit_bias",
)
_COMMON: Final = _OPENAI | _same("top_k", "min_p", "ignore_eos")
_LLAMA: Final = _COMMON | _same(
    *("typical_p", "repeat_penalty", "repeat_last_n", "mirostat", "mirostat_tau", "mirostat_eta"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("xtc_probability", "xtc_threshold", "samplers"),
)
_RUNNING_USAGE: Final = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}

OTHER: Final = Engine(_OPENAI)
VLLM: Final = Engine(
    _COMMON | {"repeat_penalty": "repetition_penalty"},
    _RUNNING_USAGE,
    renders_templates=True,
    budget_field="thinking_token_budget",
    takes_n=True,
)
LLAMA_SERVER: Final = Engine(
    _LLAMA,
    {"timings_per_token": True, "return_progress": True},
    renders_templates=True,
    budget_field="thinking_budget_tokens",
    has_llama_fields=True,
)
LLAMAYARD: Final = Engine(
    _LLAMA,
    _RUNNING_USAGE,
    renders_templates=True,
    budget_field="thinking_budget_tokens",
    takes_n=True,
    has_llama_fields=True,
)
# By `owned_by` in the server's list of models.
BY_OWNER: Final = {"vllm": VLLM, "llamacpp": LLAMA_SERVER, "llamayard": LLAMAYARD}
