"""Ollama's model names, `[host/][namespace/]model[:tag]`."""

import re
from dataclasses import dataclass, replace
from typing import Final

REGISTRY: Final = "registry.ollama.ai"
_PART: Final = r"\w[\w.-]{0,79}"
_NAME: Final = re.compile(
    rf"(?:(?:(?P<host>\w[\w.-]{{0,252}}(?::\d{{1,5}})?)/)?(?P<namespace>{_PART})/)?"
    rf"(?P<model>{_PART})(?::(?P<tag>{_PART}))?",
    re.ASCII,
)
_DEFAULT_PARTS: Final = re.compile(r"^(?:registry\.ollama\.ai/)?library/|:latest$", re.IGNORECASE)


@dataclass(frozen=True)
class Name:
    model: str
    host: str = REGISTRY
    namespace: str = "library"
    tag: str = "latest"

    def __str__(self) -> str:
        """The shortest spelling."""
        return untagged(f"{self.host}/{self.namespace}/{self.model}:{self.tag}".removeprefix(f"{REGISTRY}/"))


def parse(text: str) -> Name | None:
    match = _NAME.fullmatch(text.strip())
    if not match:
        return None
    name = Name(**{key: part for key, part in match.groupdict().items() if part})
    return replace(name, host=REGISTRY) if name.host.lower() == "ollama.com" else name


def untagged(name: str) -> str:
    return _DEFAULT_PARTS.sub("", name)


def file_safe(name: str) -> str:
    """The name under which a `host/owner/model:tag` is kept, so that it is found again."""
    return untagged(name).replace("/", "__").replace(":", "-")
