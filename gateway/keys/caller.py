"""The holder of a key, and what it may do."""

from dataclasses import dataclass
from typing import Final

from gateway.errors import YardError
from gateway.patterns import matches


@dataclass(frozen=True)
class Limits:
    # Patterns for the names of the models that it may use. With none, it may use every model.
    models: tuple[str, ...] = ()
    tokens_per_day: int | None = None
    max_parallel: int | None = None

    def allows(self, model_name: str) -> bool:
        name = model_name.removesuffix(":latest")
        return not self.models or any(matches(name, each.removesuffix(":latest")) for each in self.models)


@dataclass(frozen=True)
class Caller:
    # What the log and the usage call it. It is never the secret.
    name: str
    # Keeps each key's cached prefixes, stored responses and turns in the queue apart.
    scope: str = ""
    # It holds an admin key, or is the server's own user. Only such a caller makes and removes keys.
    is_admin: bool = False
    # It may use the management routes, as everyone may on a server that has no admin key.
    manages: bool = False
    limits: Limits = Limits()


ANONYMOUS: Final = Caller("(none)")


def key_removed() -> YardError:
    return YardError("invalid_api_key", "The request's API key was removed", "Ask an admin for another")
