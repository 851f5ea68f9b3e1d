"""The keys that a running server accepts: those in its settings, the named ones, and its own user's."""

import asyncio
import hashlib
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import replace

from gateway.errors import YardError
from gateway.keys import database
from gateway.keys.caller import ANONYMOUS, Caller, key_removed
from gateway.keys.store import KeyStore, NamedKey, digest
from gateway.settings import Settings

OWNER = Caller("(owner)", "owner", is_admin=True, manages=True)
WATCH_INTERVAL_S = 1.0


class Keyring:
    def __init__(self, settings: Settings, store: KeyStore | None = None, owner_key: str = "") -> None:
        """Raises YardError if the named keys cannot be read: the server must not start without them."""
        self.store = store
        # Called with the scopes of keys that are no longer accepted.
        self.on_revoked: Callable[[Set[str]], object] = lambda scopes: None
        self._settings = settings
        self._owner_key = owner_key
        self._stamp = database.stamp(store.path) if store else None
        self._has_had_named = self._stamp is not None
        self._named = store.read() if store else []
        self._reading = asyncio.Lock()
        self._scopes: Set[str] = set()
        self._rebuild()

    @property
    def named(self) -> Sequence[NamedKey]:
        return self._named

    @property
    def requires_key(self) -> bool:
        return bool(self._settings.api_keys) or self._has_had_named

    def identify(self, offered: Sequence[bytes]) -> Caller | None:
        """The holder of the strongest key offered. None if a key is required and none is valid."""
        # Only hashes are compared, so the time that this takes tells nothing about a key.
        if found := [caller for key in offered if (caller := self._callers.get(digest(key)))]:
            return max(found, key=lambda caller: caller.is_admin)
        return None if self.requires_key else self._anonymous

    def confirm(self, caller: Caller) -> None:
        """Raise if its key has been removed since `identify`, as during a slow upload."""
        if caller.scope and caller.scope not in self._scopes:
            raise key_removed()

    async def watch(self) -> None:
        """Runs for ever, so that a key removed from the file loses its requests though no new one comes."""
        while True:
            await asyncio.sleep(WATCH_INTERVAL_S)
            # The next request reports it.
            with suppress(YardError):
                await self.refresh()

    async def refresh(self, *, force: bool = False) -> None:
        """Read the named keys again if their file has changed, since a command may write to it directly."""
        if self.store is None or (not force and database.stamp(self.store.path) == self._stamp):
            return
        async with self._reading:
            if (stamp := database.stamp(self.store.path)) == self._stamp and not force:
                return
            # Deleting the file while the server runs does not open the server.
            self._has_had_named |= stamp is not None
            self._named = await asyncio.to_thread(self.store.read)
            self._stamp = stamp
            self._rebuild()

    def replace_configured(self, settings: Settings) -> None:
        """Take API_KEY and ADMIN_KEY from these settings, unless that would open a route to more callers."""
        if self._settings.admin_keys and not settings.admin_keys and not self._closed_by_named(settings):
            raise _would_open("ADMIN_KEY")
        if self._settings.api_keys and not settings.api_keys and not self._has_had_named:
            raise _would_open("API_KEY")
        self._settings = settings
        self._rebuild()

    def _closed_by_named(self, settings: Settings) -> bool:
        return self._has_had_named and not settings.api_keys

    def _rebuild(self) -> None:
        self._callers = dict(self._every_key())
        before, self._scopes = self._scopes, {caller.scope for caller in self._callers.values()}
        self._anonymous = replace(ANONYMOUS, manages=not self._settings.admin_keys)
        if revoked := before - self._scopes:
            self.on_revoked(revoked)

    def _every_key(self) -> Iterator[tuple[str, Caller]]:
        """Each key's hash and holder. A later entry for the same key wins."""
        api_keys, admin_keys = self._settings.api_keys, self._settings.admin_keys
        for setting, keys, is_admin in (("API_KEY", api_keys, False), ("ADMIN_KEY", admin_keys, True)):
            for number, key in enumerate(keys, 1):
                name = setting if number == 1 else f"{setting}#{number}"
                caller = Caller(name, _scope(key), is_admin, manages=is_admin or not admin_keys)
                yield digest(key.encode()), caller
        for named in self._named:
            yield (
                named.sha256,
                Caller(named.name, _scope(named.sha256), named.admin, named.admin, named.limits),
            )
        if self._owner_key:
            yield digest(self._owner_key.encode()), OWNER


def _scope(text: str) -> str:
    # Saved prompts are found by this value, so it must not change between releases.
    return hashlib.sha256(b"llamayard scope " + text.encode()).hexdigest()[:32]


def _would_open(setting: str) -> YardError:
    cause = f"{setting} is now empty, which would open the server to more callers"
    return YardError("invalid_request", cause, "Set it again, or restart the server if that is what you want")
