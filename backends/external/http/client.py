"""Requests to the server. Every wait has a deadline, and every reply a limit on its size."""

import asyncio
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Final, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from backends.external.http import wire
from backends.external.http.failures import Failures
from backends.protocol import worker_pb2 as pb

ReplyT = TypeVar("ReplyT", bound=BaseModel)
Json = dict[str, Any]

CONNECT_TIMEOUT_S: Final = 5
# Less than the 5 seconds after which vLLM and llama-server close an idle connection.
KEEP_CONNECTION_S: Final = 2
MAX_REPLY_BYTES: Final = 32 * 1024**2
MAX_ERROR_BYTES: Final = 64 * 1024


class Client:
    """It sends no header of the caller's, follows no redirect and uses no proxy."""

    def __init__(self, spec: pb.ModelSpec, url: str, key: str) -> None:
        self.url, self.failures = url, Failures(spec, url, key)
        # The routes that are not OpenAI's, such as /tokenize, are beside /v1.
        self.root = url.removesuffix("/v1")
        self.heard_at = time.monotonic()
        self._stall_s = spec.http.stall_timeout_s
        self._http = httpx.AsyncClient(
            headers={"accept-encoding": "identity"} | ({"authorization": f"Bearer {key}"} if key else {}),
            timeout=httpx.Timeout(self._stall_s, connect=min(CONNECT_TIMEOUT_S, self._stall_s)),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=KEEP_CONNECTION_S),
            verify=ssl.create_default_context() if url.startswith("https:") else False,
            trust_env=False,
        )

    async def ask(
        self,
        path: str,
        body: Json | None,
        shape: type[ReplyT],
        *,
        at_root: bool = False,
        timeout_s: float = 0,
    ) -> ReplyT:
        timeout_s = timeout_s or self._stall_s
        try:
            async with (
                asyncio.timeout(timeout_s),
                self._open(self.root if at_root else self.url, path, body) as response,
            ):
                content = await _read(response, MAX_REPLY_BYTES)
        except TimeoutError:
            raise self.failures.silent(f"did not answer {path} in {timeout_s:g} s", "STALL_TIMEOUT") from None
        return self._parse(content, shape)

    async def chunks(self, path: str, body: Json) -> AsyncGenerator[wire.Chunk, None]:
        """The events of a stream. Anything else that arrives, such as a ping, gives an empty chunk."""
        async with self._open(self.url, path, body) as response:
            kind = response.headers.get("content-type", "")
            if not kind.lower().startswith("text/event-stream"):
                start = (await _read(response, MAX_ERROR_BYTES)).decode(errors="replace")
                raise self.failures.broken(f"did not answer with a stream: {self.failures.quote(start)}")
            unfinished = bytearray()
            async for data in response.aiter_raw():
                self.heard_at = time.monotonic()
                unfinished += data
                self._check_size(unfinished)
                lines = []
                if b"\n" in data:
                    *lines, unfinished = unfinished.split(b"\n")
                for line in lines:
                    name, _, value = bytes(line).partition(b":")
                    if name == b"data" and value.strip() not in (b"", b"[DONE]"):
                        chunk = self._parse(value, wire.Chunk)
                        if chunk.error:
                            raise self.failures.of_event(path, chunk.error)
                        yield chunk
                    elif name == b"data" and value.strip():
                        return
                yield wire.Chunk()

    @asynccontextmanager
    async def _open(
        self, base: str, path: str, body: Mapping[str, Any] | None
    ) -> AsyncIterator[httpx.Response]:
        """Leaving the block early closes the connection, which is how a server learns of a cancel."""
        try:
            async with self._http.stream(
                "GET" if body is None else "POST", base + path, json=body
            ) as response:
                self.heard_at = time.monotonic()
                if response.status_code != 200:
                    text = (await _read(response, MAX_ERROR_BYTES)).decode(errors="replace")
                    retry_after = response.headers.get("retry-after", "")
                    raise self.failures.of_status(response.status_code, path, text, retry_after)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.InvalidURL) as error:
            raise self.failures.unreachable(error) from None
        except httpx.TimeoutException:
            raise self.failures.silent(f"sent nothing for {self._stall_s:g} s", "STALL_TIMEOUT") from None
        except (httpx.HTTPError, ssl.SSLError) as error:
            reason = self.failures.quote(str(error)) or type(error).__name__
            raise self.failures.broken(f"broke the connection: {reason}") from None

    def _parse(self, content: bytes, shape: type[ReplyT]) -> ReplyT:
        self._check_size(content)
        try:
            return shape.model_validate_json(content)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            fault = self.failures.quote(f"{'.'.join(map(str, first['loc'])) or 'its body'}: {first['msg']}")
            raise self.failures.broken(f"sent a reply that cannot be read ({fault})") from None

    def _check_size(self, content: bytes | bytearray) -> None:
        if len(content) > MAX_REPLY_BYTES:
            raise self.failures.broken(f"sent a message of more than {MAX_REPLY_BYTES >> 20} MiB")


async def _read(response: httpx.Response, limit_bytes: int) -> bytes:
    """Stops once it has more than the limit."""
    content = bytearray()
    async for data in response.aiter_raw():
        content += data
        if len(content) > limit_bytes:
            break
    return bytes(content)
