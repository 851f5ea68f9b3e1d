"""The command line's HTTP client of a running server."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from gateway.address import connect_address, url_of
from gateway.errors import YardError
from gateway.health import CONNECT_TIMEOUT_S
from gateway.settings import Settings

if TYPE_CHECKING:
    import httpx


def path_segment(name: str) -> str:
    return quote(name, safe="")


class Client:
    """Every failure, the server's or the network's, is raised as a YardError."""

    def __init__(self, settings: Settings) -> None:
        self.url = url_of(*connect_address(*settings.address))
        keys = settings.admin_keys + settings.api_keys
        self._headers = {"authorization": f"Bearer {keys[0]}"} if keys else {}
        # A healthy server times out sooner by itself, so this only guards against a frozen one.
        self._timeout_s = settings.queue_timeout_s + settings.load_timeout_s + settings.stall_timeout_s

    def call(self, method: str, path: str, body: object = None) -> Any:
        with self._open(method, path, body) as response:
            return json.loads(response.read())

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

        timeout = httpx.Timeout(30 if method == "GET" else self._timeout_s, connect=CONNECT_TIMEOUT_S)
        try:
            with httpx.stream(
                method, self.url + path, json=body, headers=self._headers, timeout=timeout, trust_env=False
            ) as response:
                if response.headers.get("server") != "llamayard":
                    cause = f"The program at {self.url} is not a llamayard server"
                    raise YardError("not_found", cause, "Name the right one with --address")
                if response.is_error:
                    raise _error_of(json.loads(response.read()))
                yield response
        except httpx.HTTPError as error:
            raise YardError(
                "not_found",
                f"No server answers at {self.url} ({error})",
                "Start one with `llamayard serve`, or name it with --address",
            ) from None


def _error_of(reply: dict[str, Any]) -> YardError:
    error = reply["error"]
    # Ollama's routes give the message alone.
    if isinstance(error, str):
        return YardError("invalid_request", error, "")
    return YardError(error["code"], error["message"], "")
