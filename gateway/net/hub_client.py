"""Hugging Face's own client, huggingface_hub. It is slow to import, so that happens off the event loop."""

import asyncio
import functools
import os
import re
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from gateway.errors import YardError
from gateway.net import uris

if TYPE_CHECKING:
    import httpx2
    from huggingface_hub import HfApi

T = TypeVar("T")
# From a URL to its body and the URL of the next page.
ReadPage = Callable[[str], Awaitable[tuple[bytes, str]]]

OFFLINE_REMEDY = "Unset HF_HUB_OFFLINE (and TRANSFORMERS_OFFLINE), or check HF_HOME and HF_HUB_CACHE"

# On a thread of `call`, `read` is how that thread's requests are sent.
_thread = threading.local()


async def call(work: Callable[["HfApi"], T], read_page: ReadPage) -> T:
    """Run `work`, whose GET requests `read_page` answers.

    The library's own transport has no deadline or size limit, and sleeps where nothing can cancel it.
    """
    loop, is_over = asyncio.get_running_loop(), False
    readers: list[asyncio.Task[Any] | None] = []

    async def read(url: str) -> tuple[bytes, str]:
        if is_over:
            raise asyncio.CancelledError
        readers.append(asyncio.current_task())
        return await read_page(url)

    def run() -> T:
        from huggingface_hub import HfApi

        _configure()
        _thread.read = lambda url: asyncio.run_coroutine_threadsafe(read(url), loop).result()
        # `read_page` adds the token, and only for the Hub's own host.
        return work(HfApi(uris.hub_endpoint(), token=False))

    # Not the default pool: `read_page` needs that while this thread waits.
    pool = ThreadPoolExecutor(1, "hub")
    future = loop.run_in_executor(pool, run)
    pool.shutdown(wait=False)
    try:
        return await asyncio.shield(future)
    finally:
        is_over = True
        for reader in filter(None, readers):
            reader.cancel()
        await asyncio.gather(future, return_exceptions=True)


def token() -> str:
    """The token that Hugging Face's tools would send, or else that of LocalAI's variable. It may block."""
    from huggingface_hub.errors import OIDCError
    from huggingface_hub.utils._headers import get_token_to_send

    _configure()
    localai = None if os.environ.get("HF_TOKEN") else os.environ.get("HUGGINGFACE_HUB_TOKEN")
    try:
        found = (get_token_to_send(localai or None) or "").strip()
    except OIDCError as error:
        raise YardError("download_failed", f"Hugging Face gave no token: {error}", "Set HF_TOKEN") from None
    except (OSError, UnicodeError):
        return ""
    # The HTTP library would quote a malformed header in its error.
    return found if re.fullmatch(r"[!-~]+", found) else ""


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.is_offline_mode()


def rate_limit_reset_s(headers: Mapping[str, str]) -> int:
    """When a used-up quota starts again, or 0."""
    from huggingface_hub.utils._http import parse_ratelimit_headers

    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit and not limit.remaining else 0


@functools.cache
def _configure() -> None:
    import httpx2
    from huggingface_hub import constants, set_client_factory

    # Telemetry would make a request of its own, to learn which coding agent runs us.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    # MockTransport is httpx2's way to make a transport of a function.
    set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(_answer)))


def _answer(request: "httpx2.Request") -> "httpx2.Response":
    import httpx2

    if not hasattr(_thread, "read"):
        # The renewal of a login's token.
        with httpx2.Client() as client:
            return client.send(request)
    data, next_url = _thread.read(str(request.url))
    return httpx2.Response(
        200, content=data, headers={"link": f'<{next_url}>; rel="next"'} if next_url else {}
    )
