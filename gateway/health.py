"""The health probe that the command line and `doctor` use to find a running server."""

import socket

from gateway.address import connect_address, url_of

CONNECT_TIMEOUT_S = 3.0


def is_up(listen_address: tuple[str, int]) -> bool:
    """Whether a llamayard server, and not some other program, listens on the address."""
    # httpx is slow to import, and `--help` does not need it.
    import httpx

    address = connect_address(*listen_address)
    try:
        socket.create_connection(address, CONNECT_TIMEOUT_S).close()
        reply = httpx.get(f"{url_of(*address)}/healthz", timeout=CONNECT_TIMEOUT_S, trust_env=False)
    except (OSError, httpx.HTTPError):
        return False
    return bool(reply.headers.get("server") == "llamayard")
