"""SSRF protection: which hosts and files a URL may name, depending on who sent it."""

import asyncio
import ipaddress
import os
import socket
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import urlsplit

from gateway.errors import YardError
from gateway.net import uris
from gateway.settings import Settings

# These carry an IPv4 address in their last four bytes: mapped, compatible, translated and NAT64.
_WRAPPERS = [ipaddress.IPv6Network(f"{net}/96") for net in ("::ffff:0:0", "::", "::ffff:0:0:0", "64:ff9b::")]


@dataclass(frozen=True, slots=True)
class UrlPolicy:
    local_files: bool
    private_hosts: bool
    # The model hub and GitHub, or the operator's mirrors of them, wherever those are.
    hubs: bool = True

    def within(self, document_url: str) -> "UrlPolicy":
        """The policy for the URLs inside a document. A remote document may never name a local file."""
        is_local = uris.local_path(document_url) is not None
        return UrlPolicy(self.local_files and is_local, self.private_hosts, self.hubs)


OPERATOR = UrlPolicy(local_files=True, private_hosts=True)
CLIENT = UrlPolicy(local_files=False, private_hosts=False)
PUBLIC = UrlPolicy(local_files=False, private_hosts=False, hubs=False)


def origin(url: str) -> tuple[str, str, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        if any(ip in network for network in _WRAPPERS):
            return is_public(str(ipaddress.IPv4Address(ip.packed[-4:])))
        if ip.sixtofour or ip.teredo or ip.is_site_local:
            return False
    return ip.is_global and not ip.is_multicast and not ip.is_reserved


def is_trusted(url: str, policy: UrlPolicy, settings: Settings) -> bool:
    """Whether the operator chose this URL's host, so that its address needs no check."""
    scheme, host, port = place = origin(url)
    if policy.private_hosts:
        return True
    if policy.hubs and place in (origin(uris.hub_endpoint()), origin(uris.github_endpoint(settings))):
        return True
    # The Hub redirects each large file to a CDN in its own domains.
    if policy.hubs and (scheme, port) == ("https", 443) and host.endswith((".hf.co", ".huggingface.co")):
        return True
    patterns = (word.lower() for word in settings.allowed_fetch_hosts if word.lower() != "file")
    return any(fnmatchcase(host, pattern) or pattern == f"{host}:{port}" for pattern in patterns)


async def lookup(host: str, port: int) -> list[str]:
    found = await asyncio.to_thread(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


async def public_addresses(url: str) -> list[str]:
    """The host's addresses, if all are public. Connect to these: a second look-up could differ."""
    _, host, port = origin(url)
    addresses = await lookup(host, port)
    if not all(map(is_public, addresses)):
        raise YardError(
            "forbidden",
            f"{uris.shown(url)} leads to a private address, which a URL sent over the API may not reach",
            f"The operator can allow it by adding {host} to ALLOWED_FETCH_HOSTS",
        )
    return addresses


def local_file(url: str, policy: UrlPolicy, settings: Settings) -> Path | None:
    """The file of a file:// URL that may be read, or None for another scheme."""
    if not url.startswith("file://"):
        return None
    allowed = policy.hubs and "file" in map(str.lower, settings.allowed_fetch_hosts)
    if not (policy.local_files or allowed):
        raise YardError(
            "forbidden",
            f"{uris.shown(url)} is a local file, which only the operator may name",
            "Use an http or https URL, or add `file` to ALLOWED_FETCH_HOSTS",
        )
    path = uris.local_path(url)
    # Reading a device or a pipe would never end.
    if path is None or not os.path.isfile(path):
        raise YardError("not_found", f"{uris.shown(url)} is not a file", "Check the path")
    return path
