"""Facts about network addresses."""

import ipaddress
import os
import socket

from gateway.errors import YardError

BACKLOG = 2048
_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def connect_address(host: str, port: int) -> tuple[str, int]:
    """Where a client on this machine reaches a server that listens on `host`."""
    return _LOOPBACK_FOR_WILDCARD.get(host, host), port


def url_of(host: str, port: int, tls: bool = False) -> str:
    scheme = "https" if tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::")
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        cause = f"Cannot listen on {host}:{port}: {reason}"
        raise YardError("conflict", cause, "Free the port, or choose another with --address") from None
