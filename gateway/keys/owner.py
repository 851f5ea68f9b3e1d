"""The key by which a command shows that it runs as the server's own user, on the server's machine.

A server makes one when it starts, and keeps it in a file that only its user can read. The file is named after
the server's address, so that a command never sends the key to any other.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gateway.address import connect_address, is_loopback
from gateway.files import write_atomically
from gateway.keys.store import new_secret

log = logging.getLogger(__name__)


def _path(state_path: Path, address: tuple[str, int]) -> Path:
    host, port = connect_address(*address)
    return state_path / "owner-keys" / f"{'loopback' if is_loopback(host) else host}-{port}"


@contextmanager
def published_owner_key(state_path: Path, address: tuple[str, int]) -> Iterator[str]:
    path, secret = _path(state_path, address), new_secret()
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(path, secret.encode(), 0o600)
    except OSError as error:
        log.warning("`llamayard keys` needs ADMIN_KEY, as %s cannot be written: %s", path, error.strerror)
    try:
        yield secret
    finally:
        with suppress(OSError):
            # The port is free by now, so the next server may have written its own key.
            if path.read_text() == secret:
                path.unlink()


def read_owner_key(state_path: Path, address: tuple[str, int]) -> str | None:
    """None for any user but the server's, and for a server that has another state folder."""
    try:
        return _path(state_path, address).read_text()
    except OSError:
        return None
