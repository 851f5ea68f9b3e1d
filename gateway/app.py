"""Puts the route modules together as one ASGI application."""

from functools import partial

from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.routing import Router as Dispatcher
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway import dashboard
from gateway.api import (
    admin,
    anthropic,
    audio,
    connect,
    embeddings,
    gallery,
    images,
    keys,
    llama_server,
    localai,
    ollama,
    openai,
    openapi,
)
from gateway.api.http.context import RequestContext
from gateway.api.http.endpoint_app import EndpointApp
from gateway.api.http.guards import Guards, allowed_origins
from gateway.api.http.routing import Endpoint, Router, openai_error
from gateway.api.http.waiting_bodies import WaitingBodies
from gateway.errors import YardError
from gateway.services import Services

MODULES = (
    openai,
    ollama,
    anthropic,
    llama_server,
    embeddings,
    audio,
    images,
    gallery,
    localai,
    admin,
    keys,
    connect,
    dashboard,
)
# The error shape for a request that matches no route. The first matching path prefix is used.
ERROR_SHAPES = {
    "/api/": ollama.router.errors,
    "/v1/messages": anthropic.router.errors,
    "/messages": anthropic.router.errors,
    "/": openai_error,
}


def create_app(services: Services) -> ASGIApp:
    router = Router()
    router.include(*(module.router for module in MODULES))
    router.include(openapi.router_for(router.endpoints))
    guards, bodies = (
        Guards(services.settings, services.keys),
        WaitingBodies(services.settings.max_queue_bytes),
    )
    app_of = partial(EndpointApp, services=services, guards=guards, bodies=bodies)
    routes = [
        Route(path, app_of(endpoint), methods=[endpoint.method])
        for endpoint in router.endpoints
        for path in endpoint.paths
    ]
    # Unknown paths go through an EndpointApp too, so that they get the key check, error shape and log line.
    refuse = _NoRoute(list(routes)).refuse
    routes += [
        Route(prefix + "{rest:path}", app_of(Endpoint("*", (), refuse, errors)))
        for prefix, errors in ERROR_SHAPES.items()
    ]
    app: ASGIApp = _Routes(routes)
    if origins := allowed_origins(services.settings):
        exposed = ["X-Request-Id", "Request-Id", "X-Llamayard", "Retry-After", "X-Should-Retry"]
        app = CORSMiddleware(
            app, allow_origin_regex=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed
        )
    return app


class _Routes:
    """Looks a fixed path up in a table, and tries the patterns in turn only for other paths."""

    def __init__(self, routes: list[Route]) -> None:
        self._fixed = {
            (method, route.path): route.app
            for route in reversed(routes)
            if not route.param_convertors
            for method in route.methods or ()
        }
        patterns = [route for route in routes if route.param_convertors]
        # No pattern matches a path with a line break in it.
        self._patterns = Dispatcher(patterns, redirect_slashes=False, default=routes[-1].app)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._fixed.get((scope["method"], scope["path"]), self._patterns)(scope, receive, send)


class _NoRoute:
    def __init__(self, routes: list[Route]) -> None:
        self._routes = routes

    async def refuse(self, context: RequestContext) -> Response:
        scope = context.request.scope
        path = scope["path"][:200]
        near = (route for route in self._routes if route.matches(scope)[0] is Match.PARTIAL)
        if methods := sorted({method for route in near for method in route.methods or ()}):
            cause = f"{path} does not take {scope['method']}"
            raise YardError("method_not_allowed", cause, f"Use {' or '.join(methods)}")
        raise YardError("not_found", f"There is no route {path}", "See /openapi.json for the routes")
