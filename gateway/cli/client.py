"""The command line's HTTP client of a running server."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from gateway import tls
from gateway.address import connect_address, url_of
from gateway.errors import YardError
from gateway.health import CONNECT_TIMEOUT_S, answering_url, is_ours
from gateway.keys.owner import read_owner_key
from gateway.keys.store import KeyStore
from gateway.settings import Settings

if TYPE_CHECKING:
    import httpx


def path_segment(name: str) -> str:
    return quote(name, safe="")


def _default_key(settings: Settings) -> str | None:
    if keys := settings.admin_keys + settings.api_keys:
        return keys[0]
    # Making the first named key must not lock the server's own user out.
    has_named_keys = os.path.exists(KeyStore(settings.state_path).path)
    return read_owner_key(settings.state_path, settings.address) if has_named_keys else None


class Client:
    """Every failure, the server's or the network's, is raised as a YardError."""

    def __init__(self, settings: Settings, get_timeout_s: float = 30, key: str | None = None) -> None:
        """`key` replaces the one that the settings would give; if it is empty, none is sent."""
        self._settings, self._get_timeout_s = settings, get_timeout_s
        self.url = url_of(*connect_address(*settings.address), tls.uses_tls(settings))
        key = _default_key(settings) if key is None else key
        self._headers = {"authorization": f"Bearer {key}"} if key else {}
        # A healthy server times out sooner by itself, so this only guards against a frozen one.
        self._timeout_s = settings.queue_timeout_s + settings.load_timeout_s + settings.stall_timeout_s

    def call(self, method: str, path: str, body: object = None) -> Any:
        with self._open(method, path, body) as response:
            return json.loads(response.read())

    def get_admin_or_own(self, path: str) -> Any:
        """Get /admin/`path`, or the caller's own part of it if its key does not manage the server."""
        try:
            return self.call("GET", f"/admin/{path}")
        except YardError as error:
            if error.code not in ("forbidden", "invalid_api_key"):
                raise
        return self.call("GET", f"/me/{path}")

    def events(self, path: str, body: object) -> Iterator[dict[str, Any]]:
        """The JSON events of a server-sent stream."""
        with self._open("POST", path, body) as response:
            pending = b""
            # Not iter_lines: it also splits at line separators inside JSON strings.
            for data in response.iter_bytes():
                *lines, pending = (pending + data).split(b"\n")
                for event in (json.loads(line[6:]) for line in lines if line.startswith(b"data: {")):
                    if "error" in event:
                        raise _error_of(event)
                    yield event

    @contextmanager
    def _open(self, method: str, path: str, body: object) -> Iterator["httpx.Response"]:
        import httpx

        wait_s = self._get_timeout_s if method == "GET" else self._timeout_s
        timeout = httpx.Timeout(wait_s, connect=CONNECT_TIMEOUT_S)
        # Plain HTTP need not wait for the root certificates to load.
        verify = tls.uses_tls(self._settings) and tls.client_context(self._settings.tls_cert)
        try:
            with httpx.stream(
                method,
                self.url + path,
                json=body,
                headers=self._headers,
                timeout=timeout,
                trust_env=False,
                verify=verify,
            ) as response:
                if not is_ours(response):
                    cause = f"The program at {self.url} is not a llamayard server"
                    raise YardError("not_found", cause, "Name the right one with --address")
                if response.is_error:
                    raise _error_of(json.loads(response.read()))
                yield response
        except httpx.HTTPError as error:
            raise self._unreachable(error) from None

    def _unreachable(self, error: "httpx.HTTPError") -> YardError:
        import httpx

        remedy = (
            "Give the certificate that it uses in --tls-cert or TLS_CERT, or give its public name as "
            "--address https://NAME:PORT"
        )
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return YardError("forbidden", f"The server at {self.url} is not trusted ({error})", remedy)
        host, port = self._settings.address
        actual = None if isinstance(error, httpx.TimeoutException) else answering_url((host, port))
        if actual and actual != self.url:
            if actual.startswith("https:"):
                return YardError("invalid_request", f"The server at {actual} speaks only HTTPS", remedy)
            cause = f"The server at {actual} does not speak HTTPS"
            return YardError("invalid_request", cause, "Leave out TLS_CERT, and https:// in its address")
        cause = f"No server answers at {self.url} ({error})"
        return YardError("not_found", cause, "Start one with `llamayard serve`, or name it with --address")


def _error_of(reply: dict[str, Any]) -> YardError:
    error = reply["error"]
    # Ollama's routes give the message alone.
    if isinstance(error, str):
        return YardError("invalid_request", error, "")
    remedy = "This command takes it from --api-key or API_KEY" if error["code"] == "invalid_api_key" else ""
    return YardError(error["code"], error["message"], remedy)
