"""/api/pull, /api/delete and the other routes that change the models folder."""

import hashlib
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING, Final

from starlette.responses import Response

from gateway.api.common.wire import Json, json_response, ndjson
from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Router
from gateway.api.http.streaming import stream_response
from gateway.api.ollama.common import (
    NDJSON,
    NamedModel,
    error_line,
    local_name,
    ollama_error,
    saying_not_found,
)
from gateway.errors import YardError
from gateway.gallery.ollama.names import file_safe, untagged

if TYPE_CHECKING:
    from gateway.gallery.progress import Progress

_STATUSES: Final = {
    "resolving": "pulling manifest",
    "verifying": "verifying sha256 digest",
    "writing": "writing manifest",
    "done": "success",
}

router = Router(errors=ollama_error)


class PullRequest(NamedModel):
    stream: bool = True
    insecure: bool = False


@router.post("/api/pull", body=PullRequest, access="admin")
async def pull(context: RequestContext) -> Response:
    """Install a gallery model, or a Hugging Face one named `hf.co/owner/repo:quantization`."""
    body = await context.parse(PullRequest)
    _check_allowed(context)
    statuses = _statuses(context, body.named())
    if body.stream:
        return await _stream(context, statuses)
    async with aclosing(statuses):
        async for _ in statuses:
            pass
    return json_response({"status": "success"})


@router.delete("/api/delete", body=NamedModel, access="admin")
async def delete(context: RequestContext) -> Response:
    """Remove a model and its files."""
    given = (await context.parse(NamedModel)).named()
    _check_allowed(context)
    services = context.services
    name = await local_name(context, given)
    await services.fleet.unload(name)
    with saying_not_found(given):
        await services.gallery.delete(name)
    return Response()


def _check_allowed(context: RequestContext) -> None:
    """The gallery refuses too, but only after a stream has begun or a model has been unloaded."""
    if context.services.settings.disable_gallery_endpoint:
        cause = "DISABLE_GALLERY_ENDPOINT forbids changing models over the API"
        raise YardError("forbidden", cause, "Use the llamayard command on the server")


async def _stream(context: RequestContext, statuses: AsyncGenerator[Json, None]) -> Response:
    """A ping repeats the latest status."""
    latest = b""

    async def lines() -> AsyncGenerator[bytes, None]:
        nonlocal latest
        async with aclosing(statuses):
            async for status in statuses:
                yield (latest := ndjson(status))

    return await stream_response(context, lines(), NDJSON, error_line, ping=lambda: latest)


async def _statuses(context: RequestContext, name: str) -> AsyncGenerator[Json, None]:
    last: Json = {"status": _STATUSES["resolving"]}
    yield last
    kept_as = file_safe(name) if "/" in untagged(name) and not name.startswith("ollama://") else None
    async with aclosing(context.services.gallery.pull(untagged(name), kept_as)) as steps:
        async for progress in steps:
            if (status := _status(progress)) != last:
                yield (last := status)


def _status(progress: "Progress") -> Json:
    if progress.phase != "downloading":
        return {"status": _STATUSES.get(progress.phase) or progress.message or progress.phase}
    # `ollama pull` draws one bar for each digest, so a file with no known hash uses the hash of its name.
    digest = progress.digest or hashlib.sha256(progress.file.encode()).hexdigest()
    sizes = {"total": progress.total_bytes, "completed": progress.completed_bytes}
    return {"status": f"pulling {digest[:12]}", "digest": f"sha256:{digest}", **sizes}
