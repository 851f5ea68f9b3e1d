"""The web page at /: static files that call the HTTP API."""

from pathlib import Path

from starlette.responses import PlainTextResponse, Response

from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Router
from gateway.errors import YardError

STATIC = Path(__file__).with_name("static")
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
HEADERS = {
    # Trusted Types make the browser refuse any string that a script tries to use as markup.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "cache-control": "no-cache",
}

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
