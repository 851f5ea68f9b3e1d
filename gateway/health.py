"""The health probe that the command line and `doctor` use to find a running server."""

import contextlib
import socket
from typing import TYPE_CHECKING

from gateway.address import connect_address, url_of
from gateway.settings.values import HttpsAddress

if TYPE_CHECKING:
    import httpx

CONNECT_TIMEOUT_S = 3.0


def is_up(listen_address: tuple[str, int], timeout_s: float = CONNECT_TIMEOUT_S) -> bool:
    """Whether a llamayard server, and not some other program, listens on the address."""
    return answering_url(listen_address, timeout_s) is not None


def answering_url(listen_address: tuple[str, int], timeout_s: float = CONNECT_TIMEOUT_S) -> str | None:
    """The URL of that server, which tells whether it speaks TLS."""
    address = connect_address(*listen_address)
    try:
        socket.create_connection(address, timeout_s).close()
    except OSError:
        return None
    # httpx is slow to import, and `--help` does not need it.
    import httpx

    # A TLS server drops a plain request at once. A silent program is not asked a second time.
    with contextlib.suppress(httpx.TimeoutException):
        for tls in (True,) if isinstance(listen_address, HttpsAddress) else (False, True):
            url = url_of(*address, tls)
            # No key is sent, so the certificate does not matter.
            asking = httpx.stream("GET", f"{url}/healthz", timeout=timeout_s, trust_env=False, verify=False)
            with contextlib.suppress(httpx.NetworkError, httpx.ProtocolError), asking as reply:
                return url if is_ours(reply) else None
    return None


def is_ours(reply: "httpx.Response") -> bool:
    """A reverse proxy may add its own name."""
    return "llamayard" in reply.headers.get_list("server", split_commas=True)
