"""What a source of drafts needs to know of a running sequence."""

from typing import Protocol

from backends.llama.tokens import Tokens


class Stream(Protocol):
    @property
    def tokens(self) -> Tokens:
        """The prompt and the reply so far."""

    @property
    def scope(self) -> str:
        """State is reused only within one scope."""

    @property
    def has_ended(self) -> bool: ...
