"""Runs the gateway inside a closed network, on a loopback socket that was opened outside it.

Clients can come in, and nothing can go out. The one argument is a process of that network.
"""

import ctypes
import os
import socket
import sys


def enter(pid: int) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    for kind in ("user", "net"):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            if libc.setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace of process {pid}")


def main() -> None:
    host, _, port = os.environ["LLAMAYARD_ADDRESS"].rpartition(":")
    listener = socket.create_server((host, int(port)))
    enter(int(sys.argv[1]))
    # Only a process with one thread may enter, and these may start more.
    from gateway import logs, server
    from gateway.settings import sources

    settings, _ = sources.load({})
    logs.configure(settings)
    server.serve_on(listener, settings)


if __name__ == "__main__":
    main()
