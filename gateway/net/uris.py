"""The URI schemes of galleries, turned into plain URLs."""

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from gateway.errors import YardError
from gateway.settings import Settings

HUB = "https://huggingface.co"
GITHUB_RAW = "https://raw.githubusercontent.com"
_HUB_PREFIX = re.compile(r"huggingface://|hf://|hf\.co/", re.IGNORECASE)
_URI = re.compile(r"[a-z][a-z0-9+.-]*://|github:|hf\.co/", re.IGNORECASE)
# As Hugging Face's own tools write it: the revision comes before the path.
_HUB_REVISION = re.compile(r"(?:models/)?((?:datasets/|spaces/)?[^/@]+/[^/@]+)@((?:refs/\w+/)?[^/]+)/(.+)")
_SCHEMES = "Use https://, http://, github:, huggingface:// or file://"


def is_uri(text: str) -> bool:
    return bool(_URI.match(text))


def hub_endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or os.environ.get("HF_MIRROR") or HUB).strip().rstrip("/")


def github_endpoint(settings: Settings) -> str:
    return settings.github_mirror.rstrip("/") or GITHUB_RAW


def resolve(uri: str, settings: Settings) -> str:
    """The http, https or file URL that `uri` stands for, with the operator's mirrors applied."""
    uri = uri.strip()
    scheme = uri.partition(":")[0].lower()
    if scheme == "github":
        repository, ref, path = _split(uri, uri[len("github:") :].lstrip("/"))
        return f"{github_endpoint(settings)}/{repository}/{ref}/{path}"
    if prefix := _HUB_PREFIX.match(uri):
        if match := _HUB_REVISION.fullmatch(uri, prefix.end()):
            return f"{hub_endpoint()}/{match[1]}/resolve/{quote(unquote(match[2]), safe='')}/{match[3]}"
        repository, ref, path = _split(uri, uri[prefix.end() :])
        if path.startswith(("resolve/", "blob/")):
            return _mirrored(f"{HUB}/{repository}/{path}", settings)
        return f"{hub_endpoint()}/{repository}/resolve/{ref}/{path}"
    if scheme == "ollama":
        cause = f"{shown(uri)} is a whole model, and cannot stand for one file"
        raise YardError("invalid_request", cause, f"Install it with `llamayard pull {shown(uri)}`")
    if scheme in ("oci", "ocifile"):
        raise YardError(
            "invalid_request",
            f"{shown(uri)} cannot be fetched: {scheme}:// registries are not supported",
            "Name the same weights on Hugging Face, as owner/repo:Q4_K_M, or by an https:// URL",
        )
    if scheme not in ("http", "https", "file") or not is_uri(uri):
        raise YardError("invalid_request", f"{shown(uri)!r} is not a URI that can be fetched", _SCHEMES)
    return _mirrored(scheme + uri[len(scheme) :], settings)


def hub_file(url: str) -> tuple[str, str, str] | None:
    """The repository, revision and path of a file on the Hub."""
    pattern = rf"{re.escape(hub_endpoint())}/([^/]+/[^/]+)/resolve/([^/]+)/([^?#]+)"
    return (match[1], unquote(match[2]), unquote(match[3])) if (match := re.match(pattern, url)) else None


def ends_in_file(revision: str) -> bool:
    """Whether what follows `owner/repo@` is `revision/path`, and not just a branch such as `release/1.0`."""
    return bool(re.search(r"/[^/]+\.[a-z]\w+$", revision, re.IGNORECASE))


def _split(uri: str, rest: str) -> tuple[str, str, str]:
    """Repository, ref and path in `owner/repo/path@ref`."""
    location, _, ref = rest.partition("@")
    parts = location.split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise YardError("invalid_request", f"{shown(uri)} names no file", "Write it as owner/repo/path@ref")
    return f"{parts[0]}/{parts[1]}", ref or "main", parts[2]


def _mirrored(url: str, settings: Settings) -> str:
    if match := re.match(r"https://(?:huggingface|hf)\.co/", url):
        # A file's page, as people copy it from a browser, stands for the file.
        return f"{hub_endpoint()}/" + re.sub(r"^([^/]+/[^/]+)/blob/", r"\1/resolve/", url[match.end() :])
    if settings.github_mirror and (match := re.match(r"https://(raw\.githubusercontent|github)\.com/", url)):
        return f"{github_endpoint(settings)}/{url[match.end() :]}"
    return url


def local_path(url: str) -> Path | None:
    """The file of a file:// URL. LocalAI also reads `file://models/x.yaml`, as a relative path."""
    if not url.startswith("file://"):
        return None
    text = url.removeprefix("file://").removeprefix(
        "localhost/" if url.startswith("file://localhost/") else ""
    )
    literal = Path(f"/{text}" if url.startswith("file://localhost/") else text)
    return (literal if os.path.exists(literal) else Path(unquote(str(literal)))).absolute()


def file_name(uri: str) -> str:
    """The last part of a URI's path."""
    path = urlsplit(uri).path if uri.lower().startswith("http") else uri.partition("@")[0]
    if (prefix := _HUB_PREFIX.match(uri)) and (match := _HUB_REVISION.fullmatch(uri, prefix.end())):
        path = match[3]
    return unquote(path.rstrip("/").rpartition("/")[2])


def shown(uri: str) -> str:
    """A URI fit for logs and errors: no password, and no query, which may hold a signature."""
    return re.sub(r"(?<=://)[^/]*@", "", re.split(r"[?#]", uri, maxsplit=1)[0])[:300]
