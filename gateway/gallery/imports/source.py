"""A model on this machine that can be imported."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateway.catalog.config.entries import Entry
from gateway.catalog.weights import formats
from gateway.errors import YardError


@dataclass
class Importable:
    # `ollama`, `lmstudio`, `huggingface`, `path`, or `api` for a model that a client has created.
    store: str
    # As its store calls it.
    name: str
    # What it is called here, unless the user chooses.
    model_name: str
    # It has one of these three: the parts of a weights file, a folder of safetensors, or an installed model.
    weights: list[Path] = field(default_factory=list)
    checkpoint: Path | None = None
    base: str = ""
    # The files beside the weights, by their config keys.
    companions: dict[str, list[Path]] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # Why it cannot be imported, if finding it has shown that.
    failure: YardError | None = None

    @property
    def id(self) -> str:
        return f"{self.store}@{self.name}"

    @property
    def digest(self) -> str:
        """What an install record keeps, so that the same source may be imported over it."""
        return Entry(id=f"import:{self.id}").digest()

    @property
    def files(self) -> list[Path]:
        companions = [path for paths in self.companions.values() for path in paths]
        return [
            *self.weights,
            *(self.checkpoint.glob("*.safetensors") if self.checkpoint else ()),
            *companions,
        ]

    def prefer_own_template(self) -> None:
        """As Ollama does, use the template in the weights if it can call tools and Ollama's cannot."""
        template = self.config.get("template", {}).get("ollama") if self.store == "ollama" else None
        facts = formats.facts_of(self.weights[0]) if template and ".Tools" not in template else None
        if facts and "tools" in str(facts.metadata.get("tokenizer.chat_template", "")):
            del self.config["template"]
            self.warnings.append("The template in the weights is used, as Ollama's cannot call tools")

    def problem(self) -> YardError | None:
        """What the files' headers show."""
        if self.failure:
            return self.failure
        if gone := next((path for path in self.files if not os.path.exists(path)), None):
            cause = f"{self.name} lacks its file {gone}"
            return YardError("not_found", cause, "Download it again with the program that it came from")
        problem = next(filter(None, map(formats.problem, self.files)), None)
        return problem and YardError("invalid_request", problem.cause, problem.remedy)
