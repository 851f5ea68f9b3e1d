"""Where a config's files are: paths, URIs and Hugging Face names, and what must be fetched first."""

import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Final
from urllib.parse import unquote

from gateway.catalog.backends import Backend
from gateway.catalog.config.parser import ParsedConfig
from gateway.catalog.model import Download
from gateway.catalog.safe_paths import data_path, is_inside
from gateway.catalog.watch import Watch
from gateway.catalog.weights import formats
from gateway.catalog.weights.gguf import split_parts
from gateway.errors import YardError

CONFIG_SUFFIXES: Final = (".yaml", ".yml")
_REMOTE: Final = re.compile(r"(https?|huggingface|hf)://|hf\.co/|github:", re.IGNORECASE)
_SCHEME: Final = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_USE_A_URI: Final = "Use an https://, huggingface://, github: or file:// URI"
_HUB_ID: Final = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# Many repositories use these names, so a name alone cannot tell their files apart.
_COMMON_NAME: Final = re.compile(r"(mmproj-)?((ggml-)?model)?([-_.]?(b?f\d+|i?q\d\w*))?\.\w+", re.IGNORECASE)


@dataclass
class Locator:
    """Resolves one config's file names, and records the files and downloads that it meets."""

    parsed: ParsedConfig
    folder: Path
    watch: Watch
    # Refuse any name that leads out of the folder.
    confined: bool = False
    files: list[Path] = field(default_factory=list)
    downloads: list[Download] = field(default_factory=list)

    def add_downloads(self) -> None:
        for item in self.parsed.values.get("download_files", []):
            if not self.confined and self._is_linked_file(item["filename"]):
                continue
            if fault := download_fault(item, self.folder):
                self.parsed.reject("download_files", *fault)
            else:
                sha256 = item["sha256"].strip().lower()
                self.downloads.append(Download(item["filename"], item["uri"].strip(), sha256))

    def weights(self, backend: Backend | None) -> Path | None:
        name = self.parsed.values.get("parameters.model")
        if name and backend and backend.hub_owner and self._is_hub_id(name):
            repository = name if "/" in name else f"{backend.hub_owner}/{name}"
            name = repository.replace("/", "__") + ".gguf"
            self.downloads.append(Download(name, f"huggingface://{repository}"))
        return self.file("parameters.model", name) if name else None

    def file(self, key: str, name: str, beside: Path | None = None) -> Path | None:
        """The file that `name` means, whether or not it is there yet; None if the name is wrong."""
        if _REMOTE.match(name):
            items = self.parsed.values.get("download_files", [])
            listed = [item["filename"] for item in items if item["uri"].strip() == name]
            uri, name = name, listed[0] if listed else _local_name(name)
            if not listed and not self._is_linked_file(name):
                self.downloads.append(Download(name, uri))
        elif name.lower().startswith("file://"):
            name = name[len("file://") :]
        elif scheme := _SCHEME.match(name):
            self.parsed.reject(key, f"{scheme[0]} URIs are not supported", _USE_A_URI)
            return None
        # A config written on Windows separates folders with backslashes.
        name = name.replace("\\", "/")
        if not self._is_linked_file(name) and not self.allows(key, name):
            return None
        path = self.folder / (os.path.expanduser(name) if name.startswith("~/") else name)
        if beside and (not self.confined or is_inside(self.folder, str(beside.parent / name))):
            path = beside.parent / name if self.watch.exists(beside.parent / name) else path
        parts = split_parts(path)
        for part in parts:
            self.add(part)
        return parts[0]

    def add(self, path: Path) -> None:
        self.watch.exists(path)
        self.files.append(path)

    def allows(self, key: str, name: str) -> bool:
        if self.confined and (name.startswith("~") or not is_inside(self.folder, name)):
            self.parsed.reject(key, f"{name[:200]!r} is outside the models folder", "Name a file inside it")
            return False
        return True

    def _is_linked_file(self, name: str) -> bool:
        """Whether `name` is a symlink at the top of the folder. Only the operator can have put it there."""
        path = self.folder / name
        return "/" not in name and self.watch.exists(path) and os.path.islink(path) and os.path.isfile(path)

    def _is_hub_id(self, name: str) -> bool:
        is_file = name.lower().endswith(formats.SUFFIXES) or self.watch.exists(self.folder / name)
        return not is_file and bool(_HUB_ID.fullmatch(name))


def uri_fault(uri: str) -> tuple[str, str] | None:
    """Cause and remedy, if `uri` could never be fetched."""
    uri = uri.strip()
    if _REMOTE.match(uri) or uri.lower().startswith("file://"):
        return None
    scheme = _SCHEME.match(uri)
    return f"{scheme[0]} URIs are not supported" if scheme else f"{uri[:80]!r} is no URI", _USE_A_URI


def download_fault(item: dict[str, str], folder: Path) -> tuple[str, str] | None:
    """The same for a `{filename, uri, sha256}`."""
    if fault := uri_fault(item["uri"]):
        return fault
    if not re.fullmatch(r"([0-9a-fA-F]{64})?", item["sha256"].strip()):
        return f"the sha256 of {item['filename'][:200]!r} is not 64 hex digits", "Correct it, or leave it out"
    return filename_fault(item["filename"], folder)


def filename_fault(filename: str, folder: Path) -> tuple[str, str] | None:
    """The same for a file name that a download or an install would write."""
    try:
        data_path(folder, filename)
    except YardError as error:
        return error.cause[0].lower() + error.cause[1:], error.remedy
    except UnicodeEncodeError:
        return f"{filename[:200]!r} cannot be spelt in this system's encoding", "Set LANG=C.UTF-8"
    return None


def _local_name(uri: str) -> str:
    """The URI's own file name, which is where LocalAI keeps it too, unless that is ambiguous."""
    last = PurePosixPath(unquote(re.split(r"[?#]", uri)[0])).name.partition("@")[0]
    name = re.sub(r"[^\w.+-]", "_", last).lstrip(".")[-120:]
    if name.lower().endswith(formats.SUFFIXES) and not _COMMON_NAME.fullmatch(name):
        return name
    suffix = "" if name.lower().endswith(formats.SUFFIXES) else ".gguf"
    return f"{hashlib.sha256(uri.encode()).hexdigest()[:8]}-{name}{suffix}"
