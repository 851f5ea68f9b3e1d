"""Who may call: API keys, and the Host and Origin checks that keep web pages out."""

import ipaddress
import re
import socket

from starlette.requests import Request

from gateway.address import is_loopback
from gateway.api.http.routing import Access
from gateway.errors import YardError
from gateway.keys.caller import ANONYMOUS, Caller
from gateway.keys.keyring import Keyring
from gateway.settings import Settings


def allowed_origins(settings: Settings) -> str | None:
    """A regular expression for the pages that may call, or None when CORS is off."""
    if not settings.cors:
        return None
    origins = (re.escape(origin.rstrip("/").lower()) for origin in settings.cors_allow_origins or ("*",))
    return "|".join(origin.replace(r"\*", ".*") for origin in origins)


class Guards:
    def __init__(self, settings: Settings, keys: Keyring) -> None:
        self._keys = keys
        self._origins = allowed_origins(settings)
        self._checks_host = is_loopback(settings.address[0]) or bool(settings.allowed_hosts)
        own_names = ("localhost", "host.docker.internal", socket.gethostname())
        self._hosts = {_host_name(host) for host in (*own_names, *settings.allowed_hosts)}

    async def admit(self, request: Request, access: Access) -> Caller:
        """Raise if the request is not allowed. Otherwise return who sent it."""
        host = request.headers.get("host", "")
        self._check_host(_host_name(host))
        if origin := request.headers.get("origin"):
            self._check_origin(origin.lower(), host.lower())
        if access == "public":
            return ANONYMOUS
        await self._keys.refresh()
        return self._check_key(request, access)

    def _check_host(self, name: str) -> None:
        if not self._checks_host or not name or {name, "*"} & self._hosts or name.endswith(".localhost"):
            return
        try:
            # DNS rebinding needs a host name, so an IP address is safe.
            ipaddress.ip_address(name)
        except ValueError:
            cause = f"This server does not answer to the host name {name[:100]!r}"
            raise YardError("forbidden", cause, "Add it to ALLOWED_HOSTS") from None

    def _check_origin(self, origin: str, host: str) -> None:
        if origin in (f"http://{host}", f"https://{host}"):
            return
        if not (self._origins and re.fullmatch(self._origins, origin)):
            cause = f"Pages from {origin[:100]!r} may not call this server"
            raise YardError("forbidden", cause, "Set CORS=true and list the page in CORS_ALLOW_ORIGINS")

    def _check_key(self, request: Request, access: Access) -> Caller:
        """The holder of the request's key. Raises YardError if it may not use a route of this kind."""
        offered = _offered_keys(request)
        caller = self._keys.identify(offered)
        if caller is None or (access == "admin" and not caller.manages and not caller.scope):
            cause = "The API key is not valid" if offered else "The request has no API key"
            raise YardError("invalid_api_key", cause, "Send one as `Authorization: Bearer KEY`")
        if access == "admin" and not caller.manages:
            remedy = "Send a key from ADMIN_KEY, or one that was made with `llamayard keys add --admin`"
            raise YardError("forbidden", "This route manages the server", remedy)
        return caller


def _host_name(host: str) -> str:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().rstrip(".")


def _offered_keys(request: Request) -> list[bytes]:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    keys = (
        bearer if scheme.lower() == "bearer" else "",
        request.headers.get("x-api-key", ""),
        request.headers.get("xi-api-key", ""),
        request.cookies.get("token", ""),
    )
    return [key.encode("latin-1", "replace").strip() for key in keys if key.strip()]
