"""The one HTTP client for outside hosts. Each hop of a redirect is checked on its own."""

import asyncio
import base64
import functools
import importlib
import re
import ssl
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from gateway.errors import YardError
from gateway.logs import printable
from gateway.net import hub_client, uris, url_policy
from gateway.net.url_policy import PUBLIC, UrlPolicy, origin
from gateway.settings import Settings
from gateway.units import format_bytes

if TYPE_CHECKING:
    import httpx

T = TypeVar("T")

MAX_REDIRECTS = 10
CONNECT_TIMEOUT_S = 10.0
# The waits between tries, which also bound their number.
RETRY_WAITS_S = (0.25, 0.75, 2.0)
# A host that asks for a longer pause than this is not waited for.
MAX_RETRY_AFTER_S = 60
_CHECK_NETWORK = "Check the URL, the network and any proxy, then try again"


class Transient(YardError):
    """A failure that may not happen on another try."""

    def __init__(self, cause: str, remedy: str = _CHECK_NETWORK, wait_s: int = 0) -> None:
        super().__init__("download_failed", cause, remedy)
        # The pause that the host asked for.
        self.wait_s = wait_s


class Refused(YardError):
    """The host answered, with a status that another try would not change."""

    def __init__(self, url: str, answer: int, said: str) -> None:
        remedy = "Check the URL; a gallery entry may be stale"
        if answer in (401, 403) and _is_hub(url):
            remedy = "Check the name; for a private or gated repository, accept its terms and set HF_TOKEN"
        super().__init__("download_failed", f"{uris.shown(url)} answered with {said}", remedy)
        self.answer, self.said = answer, said


@dataclass(frozen=True)
class Opened:
    response: "httpx.Response"
    # The SHA-256 that a host on the way gave for the content, or "".
    sha256: str

    @property
    def length(self) -> int:
        text: str = self.response.headers.get("content-length", "")
        return int(text) if text.isdecimal() else 0


@dataclass(frozen=True)
class Document:
    data: bytes
    # The next page of a listing.
    next_url: str = ""


@dataclass(frozen=True)
class Fetcher:
    settings: Settings
    policy: UrlPolicy

    @asynccontextmanager
    async def open(
        self, url: str, headers: Mapping[str, str] | None = None, method: str = "GET"
    ) -> AsyncIterator[Opened]:
        """A successful response with its body unread. Network failures, then or later, are Transient."""
        await asyncio.to_thread(_import_client)
        import httpx

        asked, sha256 = url, ""
        try:
            for _ in range(MAX_REDIRECTS + 1):
                async with AsyncExitStack() as stack:
                    response = await self._send(stack, method, httpx.URL(url), headers or {})
                    sha256 = sha256 or _stated_sha256(url, response)
                    if not response.has_redirect_location:
                        _check_status(asked, response, self.policy.hubs and _is_hub(url))
                        yield Opened(response, sha256)
                        return
                    url = str(httpx.URL(url).join(response.headers["location"]))
        except httpx.TimeoutException:
            raise Transient(f"{uris.shown(asked)} stopped answering") from None
        except httpx.RemoteProtocolError:
            # Its text can quote what the host sent.
            raise Transient(f"{uris.shown(asked)} broke off its answer") from None
        except httpx.TransportError as error:
            reason = str(error) or type(error).__name__
            raise Transient(f"{uris.shown(asked)} could not be fetched ({reason})") from None
        except httpx.InvalidURL:
            raise _invalid(asked) from None
        raise YardError("download_failed", f"{uris.shown(asked)} redirects without end", "Check the URL")

    async def read(
        self, url: str, limit_bytes: int, retry: bool = True, headers: Mapping[str, str] | None = None
    ) -> Document:
        """A whole small document, from an http, https or file URL."""
        if path := url_policy.local_file(url, self.policy, self.settings):
            return Document(await asyncio.to_thread(_read_file, path, limit_bytes))
        attempt = functools.partial(self._read_once, url, limit_bytes, headers)
        return await (retrying(attempt) if retry else attempt())

    async def size(self, url: str) -> int:
        """How long a file is, or 0 if its host will not say soon."""
        if path := url_policy.local_file(url, self.policy, self.settings):
            return path.stat().st_size
        with suppress(Transient, Refused, TimeoutError):
            async with asyncio.timeout(5), self.open(url, method="HEAD") as opened:
                return opened.length
        return 0

    async def _read_once(self, url: str, limit_bytes: int, headers: Mapping[str, str] | None) -> Document:
        data = bytearray()
        try:
            # A host that sends a byte now and then would pass the timeout on each read.
            async with asyncio.timeout(self.settings.download_timeout_s), self.open(url, headers) as opened:
                if opened.length > limit_bytes:
                    raise _too_large(url, limit_bytes)
                async for chunk in opened.response.aiter_raw():
                    data += chunk
                    if len(data) > limit_bytes:
                        raise _too_large(url, limit_bytes)
        except TimeoutError:
            cause = f"{uris.shown(url)} did not arrive in {self.settings.download_timeout_s:g} s"
            raise YardError("download_failed", cause, "Try again, or raise DOWNLOAD_TIMEOUT") from None
        next_url = opened.response.links.get("next", {}).get("url", "")
        if is_encoded(opened):
            return Document(await asyncio.to_thread(_inflate, url, bytes(data), limit_bytes), next_url)
        return Document(bytes(data), next_url)

    async def _send(
        self,
        stack: AsyncExitStack,
        method: str,
        url: "httpx.URL",
        headers: Mapping[str, str],
    ) -> "httpx.Response":
        import httpx

        if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 1) < 65536:
            raise _invalid(str(url))
        if self.policy.hubs and _is_hub(str(url)) and await asyncio.to_thread(hub_client.is_offline):
            cause = f"HF_HUB_OFFLINE is set, and the Hugging Face cache does not hold {uris.shown(str(url))}"
            raise YardError("model_not_found", cause, hub_client.OFFLINE_REMEDY)
        credentials = await self._credentials(url)
        hosts, proxy = await self._route(url)
        context = await asyncio.to_thread(_tls_context, url.scheme == "https" or bool(proxy))
        # A bare transport keeps no cookies, reads no .netrc and logs no URL.
        transport = await stack.enter_async_context(httpx.AsyncHTTPTransport(context, proxy=proxy))
        wait_s = self.settings.download_timeout_s
        timeout = httpx.Timeout(wait_s, connect=min(wait_s, CONNECT_TIMEOUT_S)).as_dict()
        headers = {
            "host": url.netloc.decode(),
            "user-agent": "llamayard",
            "accept-encoding": "identity",
            **credentials,
            **headers,
        }
        # Through a proxy, the name would also be used to check the proxy's own certificate.
        extensions = {"timeout": timeout} | ({} if proxy else {"sni_hostname": url.raw_host.decode()})
        while True:
            target = url.copy_with(host=hosts.pop(0), userinfo=b"")
            try:
                response = await transport.handle_async_request(
                    httpx.Request(method, target, headers=headers, extensions=extensions)
                )
            except (httpx.ConnectError, httpx.ConnectTimeout):
                if not hosts:
                    raise
            else:
                stack.push_async_callback(response.aclose)
                return response

    async def _route(self, url: "httpx.URL") -> tuple[list[str], str | None]:
        """The hosts to try, and the proxy. A checked address uses no proxy, which would resolve it again."""
        if url_policy.is_trusted(str(url), self.policy, self.settings):
            return [url.host], _proxy(url)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                return (await url_policy.public_addresses(str(url)))[:4], None
        except (OSError, UnicodeError):
            raise Transient(f"The host {url.host} could not be found") from None

    async def _credentials(self, url: "httpx.URL") -> dict[str, str]:
        if url.userinfo:
            pair = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            return {"authorization": f"Basic {pair}"}
        if self.policy.hubs and _is_hub(str(url)) and (token := await asyncio.to_thread(hub_client.token)):
            return {"authorization": f"Bearer {token}"}
        return {}


async def fetch_bytes(url: str, settings: Settings, limit_bytes: int) -> bytes:
    """What a client's URL holds: http or https, on a public host or one that the operator allows."""
    return (await Fetcher(settings, PUBLIC).read(url, limit_bytes, retry=False)).data


async def retrying(attempt: Callable[[], Awaitable[T]], progress: Callable[[], int] = int) -> T:
    """Repeat `attempt` while it fails with Transient. The tries start anew whenever `progress` grows."""
    waits, best = list(RETRY_WAITS_S), progress()
    for _ in range(100):
        try:
            return await attempt()
        except Transient as failure:
            if progress() > best:
                waits, best = list(RETRY_WAITS_S), progress()
            if not waits or failure.wait_s > MAX_RETRY_AFTER_S:
                raise
            wait_s = max(waits.pop(0), failure.wait_s)
        await asyncio.sleep(wait_s)
    return await attempt()


def is_encoded(opened: Opened) -> bool:
    return opened.response.headers.get("content-encoding", "").lower() not in ("", "identity")


@functools.cache
def _import_client() -> None:
    """The imports that a first request would make are slow; call this off the event loop."""
    for module in ("httpx", "httpcore", "anyio._backends._asyncio"):
        with suppress(ImportError):
            importlib.import_module(module)


@functools.cache
def _tls_context(is_used: bool) -> ssl.SSLContext:
    """Loading the trusted certificates is slow too, and plain HTTP does without."""
    if not is_used:
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    import httpx2

    # That of Hugging Face's client: SSL_CERT_FILE, or else the system's certificates.
    return httpx2.create_ssl_context()


def _proxy(url: "httpx.URL") -> str | None:
    from urllib.request import getproxies, proxy_bypass

    if re.fullmatch(r"localhost|::1|127(\.\d+){3}", url.host) or proxy_bypass(url.netloc.decode()):
        return None
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if proxy and "://" in proxy and not proxy.startswith(("http://", "https://")):
        cause = f"The proxy {uris.shown(proxy)} is not an HTTP proxy"
        raise YardError("download_failed", cause, "Set HTTPS_PROXY to one that is")
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")


def _is_hub(url: str) -> bool:
    return origin(url) == origin(uris.hub_endpoint())


def _stated_sha256(url: str, response: "httpx.Response") -> str:
    names = ["x-linked-etag", "x-checksum-sha256"]
    if _is_hub(url):
        names.append("etag")
    values = (str(response.headers.get(name, "")).strip('"').lower() for name in names)
    return next((value for value in values if re.fullmatch(r"[0-9a-f]{64}", value)), "")


def _check_status(url: str, response: "httpx.Response", is_hub: bool) -> None:
    status, headers = response.status_code, response.headers
    if status in (200, 206):
        return
    said = f"HTTP {status}"
    if is_hub and (message := headers.get("x-error-message")):
        said += f" ({printable(message[:300])})"
    if status not in (408, 429) and (status < 500 or status == 501):
        raise Refused(url, status, said)
    cause, pause = f"{uris.shown(url)} answered with {said}", headers.get("retry-after", "")
    wait_s = int(pause) if re.fullmatch(r"[0-9]{1,9}", pause) else 0
    if is_hub and status == 429:
        wait_s = hub_client.rate_limit_reset_s(headers) or wait_s
    if not wait_s:
        raise Transient(cause)
    remedy = f"Try again in {wait_s} s" + (", or set HF_TOKEN for a higher limit" if is_hub else "")
    raise Transient(cause, remedy, wait_s)


def _read_file(path: Path, limit_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise YardError("not_found", f"{path} cannot be read ({error.strerror})", "Check its owner") from None
    if len(data) > limit_bytes:
        raise _too_large(str(path), limit_bytes)
    return data


def _inflate(url: str, data: bytes, limit_bytes: int) -> bytes:
    """Some hosts store a document compressed, and send it so whatever the request asks."""
    try:
        data = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(data, limit_bytes + 1)
    except zlib.error:
        cause = f"{uris.shown(url)} came in an encoding that was not asked for"
        raise YardError("download_failed", cause, "Use a host that sends it plain") from None
    if len(data) > limit_bytes:
        raise _too_large(url, limit_bytes)
    return data


def _too_large(url: str, limit_bytes: int) -> YardError:
    cause = f"{uris.shown(url)} is larger than the limit of {format_bytes(limit_bytes)}"
    return YardError("request_too_large", cause, "Check that the URL names the right file")


def _invalid(url: str) -> YardError:
    return YardError("invalid_request", f"{uris.shown(url)!r} is not an http or https URL", "Check the URL")
