"""The web page at /: static files that call the HTTP API."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import Field
from starlette.responses import JSONResponse, PlainTextResponse, Response

from gateway.api.common.fields import invalid
from gateway.api.http.body import Body
from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Router
from gateway.errors import YardError

STATIC = Path(__file__).with_name("static")
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
HEADERS = {
    # Trusted Types make the browser refuse any string that a script tries to use as markup.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "cache-control": "no-cache",
    # A link in a reply must reach no other host until it is followed.
    "x-dns-prefetch-control": "off",
}
# static/markdown.js keeps to these two.
MAX_MARKDOWN_CHARS = 100_000
MAX_MARKDOWN_TEXTS = 100
# This includes the wait for the thread.
MARKDOWN_TIMEOUT_S = 3

# One thread, so that many open chats cannot crowd out the event loop.
_markdown_thread = ThreadPoolExecutor(1, "markdown")

router = Router()


def _file(context: RequestContext, name: str) -> Response:
    file = next((file for file in STATIC.iterdir() if file.name == name), None)
    if file is None or context.services.settings.disable_webui:
        raise YardError("not_found", "There is no such file", "The dashboard is at /")
    return Response(file.read_bytes(), headers=HEADERS, media_type=MEDIA_TYPES.get(file.suffix))


@router.get("/", access="public", polled=True)
async def page(context: RequestContext) -> Response:
    """The dashboard. Ollama's clients also probe this path."""
    if context.services.settings.disable_webui:
        return PlainTextResponse("llamayard is running")
    return _file(context, "index.html")


@router.get("/static/{name}", access="public", polled=True)
async def static_file(context: RequestContext) -> Response:
    """A file of the dashboard."""
    return _file(context, context.request.path_params["name"])


class MarkdownRequest(Body):
    texts: list[str] = Field(max_length=MAX_MARKDOWN_TEXTS)


@router.post("/dashboard/markdown", body=MarkdownRequest, polled=True)
async def parse_markdown(context: RequestContext) -> Response:
    """Parse replies for the dashboard's chat. The tree of a text that costs too much is null."""
    if context.services.settings.disable_webui:
        raise YardError("not_found", "The dashboard is off", "Unset DISABLE_WEBUI")
    texts = (await context.parse(MarkdownRequest)).texts
    if sum(map(len, texts)) > MAX_MARKDOWN_CHARS:
        cause = f"texts has more than {MAX_MARKDOWN_CHARS:,} characters in all"
        raise invalid(cause, "Send less in one request", param="texts")
    deadline = time.monotonic() + MARKDOWN_TIMEOUT_S
    return await asyncio.wrap_future(_markdown_thread.submit(_trees, texts, deadline))


def _trees(texts: list[str], deadline: float) -> Response:
    # Most servers never need the parser, so its import does not delay the start.
    from gateway.dashboard.markdown import parse

    return JSONResponse({"trees": [parse(text, deadline) for text in texts]})
