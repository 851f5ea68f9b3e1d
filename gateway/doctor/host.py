"""The CPU quota, the memory limit, the folders and the port."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from gateway import tls
from gateway.address import is_loopback, listen, url_of
from gateway.doctor.finding import Finding
from gateway.errors import YardError
from gateway.health import answering_url
from gateway.keys.keyring import Keyring
from gateway.keys.store import KeyStore
from gateway.machine import Memory
from gateway.settings import Settings
from gateway.units import format_bytes

# The starter model needs more than this, both in memory and on disk.
_LITTLE_BYTES: Final = 512 * 1024**2


def threads(wanted: int, usable: int, quota: float | None) -> Finding:
    limit = "no CPU quota" if quota is None else f"a quota of {quota:g} CPUs"
    if wanted > usable:
        cause = f"THREADS is {wanted}, but only {usable} can run at once ({limit}), and the rest hold them up"
        return Finding.warning("cpu", cause, f"Unset THREADS, or set it to {usable}")
    if quota is not None and quota < 1:
        return Finding.warning("cpu", f"With {limit}, replies pause often", "Give the container a whole CPU")
    return Finding.ok("cpu", f"{limit}; threads for each model: {wanted or usable}")


def memory(available: Memory) -> Finding:
    fact = f"{format_bytes(available.free_bytes)} of {format_bytes(available.total_bytes)} free"
    if available.free_bytes < _LITTLE_BYTES:
        return Finding.warning("memory", f"Only {fact}", "Stop other programs, or raise the memory limit")
    return Finding.ok("memory", fact)


def folders(settings: Settings) -> Iterator[Finding]:
    yield _folder("MODELS_PATH", settings.models_path, "no model can be installed or deleted")
    yield _folder("STATE_PATH", settings.state_path, "crash reports and saved prompts cannot be kept")
    if settings.image_path:
        yield _folder("IMAGE_PATH", settings.image_path, "generated images cannot be served by URL")


def _folder(name: str, path: Path, loss: str) -> Finding:
    """The server makes a folder when it first needs it, so a missing one is judged by its parent."""
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    elsewhere = f"or set {name} to another folder"
    if not os.path.isdir(nearest):
        return Finding.error("folders", f"{name}: {nearest} is not a folder", f"Move it away, {elsewhere}")
    remedy = f"Change its owner or permissions, {elsewhere}"
    if not os.access(nearest, os.R_OK | os.X_OK):
        return Finding.error("folders", f"{name}: user {os.getuid()} may not read {nearest}", remedy)
    if not os.access(nearest, os.W_OK):
        cause = f"{name}: user {os.getuid()} may not write to {nearest}, so {loss}"
        return Finding.warning("folders", cause, remedy)
    free_bytes = shutil.disk_usage(nearest).free
    fact = f"{name}: {path}{'' if nearest == path else ' (not made yet)'} has {format_bytes(free_bytes)} free"
    if free_bytes < _LITTLE_BYTES:
        return Finding.warning("folders", fact, f"Free some space, {elsewhere}")
    return Finding.ok("folders", fact)


def port(settings: Settings) -> Iterator[Finding]:
    url = url_of(*settings.address, tls.uses_tls(settings))
    try:
        if tls.server_context(settings):
            yield Finding.ok("tls", f"the certificate in {settings.tls_cert} matches its key")
    except YardError as error:
        yield Finding.error("tls", error.cause, error.remedy)
    try:
        listen(*settings.address).close()
    except YardError as error:
        if running := answering_url(settings.address):
            yield Finding.ok("port", f"a llamayard server is listening on {running}")
        else:
            yield Finding.error("port", error.cause, error.remedy)
    else:
        yield Finding.ok("port", f"{url} is free")
    try:
        is_open = not Keyring(settings, KeyStore(settings.state_path)).requires_key
    except YardError as error:
        yield Finding.error("keys", error.cause, error.remedy)
        return
    if is_open and not is_loopback(settings.address[0]):
        remedy = "Set API_KEY, or listen on 127.0.0.1"
        yield Finding.warning("port", f"{url} is open to the network with no API key", remedy)
