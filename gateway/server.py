"""The gateway's life cycle: bind, start, preload, serve, drain."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import resource
import signal
import socket
import sys
from collections.abc import Callable
from types import FrameType

import uvicorn
import uvloop

from gateway import logs, tls
from gateway.address import BACKLOG, is_loopback, listen, url_of
from gateway.api.http.connection import Connection
from gateway.app import create_app
from gateway.catalog import Catalog
from gateway.errors import YardError, as_yard_error
from gateway.event_loop import SWITCH_INTERVAL_S, watch_lag
from gateway.fleet import Fleet
from gateway.fleet.deleted import unload_deleted
from gateway.gallery import Gallery
from gateway.keys.keyring import Keyring
from gateway.keys.owner import published_owner_key
from gateway.keys.store import KeyStore
from gateway.keys.usage import UsageLog
from gateway.metrics import Metrics
from gateway.services import Services
from gateway.settings import Settings

# Time for the last errors to reach their clients, once the shutdown grace period is over.
FINAL_ERRORS_S = 3
# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, with their values.
_MALLOC_OPTIONS = ((-1, 4 * 1024**2), (-3, 1024**2))

log = logging.getLogger(__name__)


class _DrainingServer(uvicorn.Server):
    def __init__(self, services: Services) -> None:
        self._services = services
        Connection.timeout_s = services.settings.client_timeout_s
        config = uvicorn.Config(
            create_app(services),
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            headers=[("server", "llamayard")],
            backlog=BACKLOG,
            # Longer than clients keep an idle connection, so that none reuses one just as we close it.
            timeout_keep_alive=round(Connection.timeout_s) + 1,
            timeout_graceful_shutdown=round(services.settings.shutdown_grace_s) + FINAL_ERRORS_S,
        )
        config.load()
        config.ssl = tls.server_context(services.settings)
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own handler raises the signal again before the workers have been stopped.
        self.force_exit, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("stopping; running requests have %g s to end", self._services.settings.shutdown_grace_s)
        draining = asyncio.create_task(self._services.fleet.drain())
        await super().shutdown(sockets)
        draining.cancel()


def run(settings: Settings, notes: list[str], reread: Callable[[], Settings]) -> None:
    """`reread` gives the settings as their files now stand. Their keys are taken on SIGHUP."""
    logs.configure(settings)
    for note in notes:
        log.warning(note)
    listener = listen(*settings.address)
    host, port = listener.getsockname()[:2]
    with published_owner_key(settings.state_path, (host, port)) as owner_key:
        keys = Keyring(settings, KeyStore(settings.state_path), owner_key)
        if not is_loopback(host) and not keys.requires_key:
            log.warning("%s is open to the network with no API key: anyone can use it; set API_KEY", host)
        _allow_many_connections()
        uvloop.run(_serve(listener, settings, keys, UsageLog(settings.state_path), reread))


def serve_on(listener: socket.socket, settings: Settings) -> None:
    """Serve for one command: without the named keys, and without saving the usage."""
    _allow_many_connections()
    uvloop.run(_serve(listener, settings, Keyring(settings), UsageLog(None), lambda: settings))


def _allow_many_connections() -> None:
    """The usual limit of 1,024 descriptors is below what the queue alone may hold."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _return_large_blocks() -> None:
    """Once it has freed a large body, glibc would keep the memory of every later copy of one."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, size_bytes in _MALLOC_OPTIONS:
            mallopt(option, size_bytes)


async def _serve(
    listener: socket.socket,
    settings: Settings,
    keys: Keyring,
    usage: UsageLog,
    reread: Callable[[], Settings],
) -> None:
    catalog, metrics = Catalog(settings), Metrics()
    fleet = Fleet(settings, metrics)
    fleet.accounting.on_usage, keys.on_revoked = usage.add, fleet.revoke
    services = Services(settings, catalog, fleet, Gallery(settings, catalog), metrics, keys, usage)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, _reread_keys, keys, reread)
    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.push_async_callback(usage.save)
        await services.fleet.start()
        cleanup.push_async_callback(services.fleet.aclose)
        cleanup.push_async_callback(services.gallery.aclose)
        server = _DrainingServer(services)
        cleanup.callback(asyncio.create_task(_preload(services)).cancel)
        cleanup.callback(asyncio.create_task(unload_deleted(fleet, catalog)).cancel)
        cleanup.callback(asyncio.create_task(keys.watch()).cancel)
        cleanup.callback(asyncio.create_task(watch_lag(metrics.loop_lagged)).cancel)
        _return_large_blocks()
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        # The objects that exist by now are permanent, so the garbage collector need not scan them.
        gc.freeze()
        host, port = listener.getsockname()[:2]
        log.info("listening on %s", url_of(host, port, tls.uses_tls(settings)))
        await server.serve([listener])


def _reread_keys(keys: Keyring, reread: Callable[[], Settings]) -> None:
    try:
        keys.replace_configured(reread())
    except YardError as error:
        log.error("SIGHUP: the keys stay as they were. %s", error)
    else:
        log.info("SIGHUP: reread the keys; other settings change only with a restart")


async def _preload(services: Services) -> None:
    await services.gallery.preload()
    # This also logs each config's warnings now, before its first request.
    names = ", ".join(model.name for model in await services.models())
    advice = "none; try `llamayard pull smollm2`, or choose another folder with MODELS_PATH"
    log.info("models in %s: %s", services.settings.models_path, names or advice)
    for name in services.settings.load_to_memory:
        try:
            await services.fleet.load(await services.model(name))
        except Exception as failure:
            log.error("LOAD_TO_MEMORY: %s", as_yard_error(failure))
