"""What Ollama keeps beside a model's weights, as the keys of a config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from backends.protocol import worker_pb2 as pb
from gateway.catalog.config import specs
from gateway.catalog.config.keys import KEYS
from gateway.catalog.config.templates import check_go_template

_SAMPLING: Final = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "seed"),
    *("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"),
)
_KEYS: Final = {
    **{name: f"parameters.{name}" for name in _SAMPLING},
    **{name: name for name in ("mirostat", "mirostat_tau", "mirostat_eta", "main_gpu")},
    "num_predict": "parameters.max_tokens",
    "num_keep": "parameters.n_keep",
    "num_batch": "parameters.batch",
    "num_ctx": "context_size",
    "num_gpu": "gpu_layers",
    "num_thread": "threads",
    "use_mmap": "mmap",
    "use_mlock": "mmlock",
    "draft_num_predict": "n_draft",
    "stop": "stopwords",
}
NO_MESSAGES: Final = "The example messages are ignored; put them in the system prompt, or in each chat"


@dataclass
class Customization:
    # By dotted key.
    values: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # The fields of a request that the warnings are about.
    ignored: list[str] = field(default_factory=list)

    @property
    def config(self) -> dict[str, Any]:
        return specs.nested(self.values)

    def set_parameter(self, name: str, value: Any) -> None:
        """Raises ValueError for a wrong value. Stop strings add up."""
        if name not in _KEYS:
            self._ignore(f"parameters.{name[:80]}", "no key of a config means it")
            return
        key = _KEYS[name]
        parsed = KEYS[key].parse(value)
        if name == "stop":
            self.values[key] = [*self.values.get(key, ()), *parsed]
        elif name == "repeat_last_n" and not parsed:
            self._ignore(
                "parameters.repeat_last_n", "a repeat_penalty of 1, and not this, turns the penalty off"
            )
        # Both programs take these values for "choose for me".
        elif parsed is None or (name in ("num_gpu", "seed") and value == -1):
            self.values.pop(key, None)
        else:
            self.values[key] = value

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Raises ValueError, naming the parameter."""
        for name, value in parameters.items():
            try:
                if value is not None:
                    self.set_parameter(name, value)
            except ValueError as error:
                raise ValueError(f"{name[:80]}: {error}") from None

    def set_system(self, text: str) -> None:
        if text:
            self.values["system_prompt"] = text

    def set_template(self, text: str, where: str, line: int = 1) -> None:
        """Raises YardError if it does not parse. Ollama's default, the bare prompt, counts as none."""
        if "{{" in text and "".join(text.split()) != "{{.Prompt}}":
            check_go_template(pb.Template(source=text, file=where, first_line=line))
            self.values["template.ollama"] = text
        elif text.strip() and "{{" not in text:
            self._ignore("template", "it prints no part of a chat")

    def _ignore(self, name: str, reason: str) -> None:
        self.ignored.append(name)
        self.warnings.append(f"{name} is ignored: {reason}")
