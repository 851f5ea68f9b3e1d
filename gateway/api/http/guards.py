"""Who may call: API keys, and the Host and Origin checks that keep web pages out."""

import hashlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Sequence

from starlette.requests import Request

from gateway.address import is_loopback
from gateway.api.http.routing import Access
from gateway.errors import YardError
from gateway.settings import Settings


def allowed_origins(settings: Settings) -> str | None:
    """A regular expression for the pages that may call, or None when CORS is off."""
    if not settings.cors:
        return None
    origins = (re.escape(origin.rstrip("/").lower()) for origin in settings.cors_allow_origins or ("*",))
    return "|".join(origin.replace(r"\*", ".*") for origin in origins)


class Guards:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._origins = allowed_origins(settings)
        self._checks_host = is_loopback(settings.address[0]) or bool(settings.allowed_hosts)
        own_names = ("localhost", "host.docker.internal", socket.gethostname())
        self._hosts = {_host_name(host) for host in (*own_names, *settings.allowed_hosts)}

    def admit(self, request: Request, access: Access) -> str:
        """Raise if the request is not allowed. Otherwise return the cache scope of its API key."""
        host = request.headers.get("host", "")
        self._check_host(_host_name(host))
        if origin := request.headers.get("origin"):
            self._check_origin(origin.lower(), host.lower())
        return "" if access == "public" else self._check_key(request, access)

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

    def _check_key(self, request: Request, access: Access) -> str:
        api_keys, admin_keys = self._settings.api_keys, self._settings.admin_keys
        offered = _offered_keys(request)
        admin_key = _match(offered, admin_keys)
        key = admin_key or _match(offered, api_keys)
        needs_admin = access == "admin" and bool(admin_keys)
        if key is None and (api_keys or needs_admin):
            cause = "The API key is not valid" if offered else "The request has no API key"
            raise YardError("invalid_api_key", cause, "Send one as `Authorization: Bearer KEY`")
        if needs_admin and admin_key is None:
            raise YardError("forbidden", "This route manages the server", "Send a key from ADMIN_KEY")
        return hashlib.sha256(b"llamayard scope " + key).hexdigest()[:32] if key else ""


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


def _match(offered: Sequence[bytes], keys: Sequence[str]) -> bytes | None:
    matches = [mine for mine in offered for key in keys if hmac.compare_digest(mine, key.encode())]
    return matches[0] if matches else None
