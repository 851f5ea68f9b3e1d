"""Unpack an archive's regular files, within a size cap."""

import bz2
import gzip
import io
import lzma
import stat
import tarfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, cast

from gateway.catalog import safe_paths
from gateway.errors import YardError
from gateway.units import format_bytes

MAX_MEMBERS = 20_000
# Weights hardly compress; a zip bomb expands a thousandfold.
MAX_EXPANSION = 20
ALWAYS_ALLOWED_BYTES = 64 * 1024**2
_TAR_OPENERS: dict[tuple[str, ...], Callable[..., Any]] = {
    (".tar",): open,
    (".tar.gz", ".tgz"): gzip.open,
    (".tar.bz2", ".tbz2"): bz2.open,
    (".tar.xz", ".txz"): lzma.open,
}
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError)


def is_archive(filename: str) -> bool:
    return any(filename.lower().endswith(suffixes) for suffixes in (*_TAR_OPENERS, (".zip",)))


class _Meter:
    """Counts unpacked bytes, headers too, and stops the work at the cap or when asked."""

    def __init__(self, filename: str, limit_bytes: int, stop: threading.Event) -> None:
        self._filename, self._limit_bytes, self._stop = filename, limit_bytes, stop
        self._total_bytes = 0

    def count(self, data: bytes) -> bytes:
        self._total_bytes += len(data)
        if self._stop.is_set():
            raise YardError("request_cancelled", "The install was cancelled", "")
        if self._total_bytes > self._limit_bytes:
            raise _refused(
                self._filename, f"unpacks to more than the limit of {format_bytes(self._limit_bytes)}"
            )
        return data


class _Metered(io.RawIOBase):
    def __init__(self, stream: IO[bytes], meter: _Meter) -> None:
        self._stream, self._meter = stream, meter

    def read(self, size: int = -1) -> bytes:
        return self._meter.count(self._stream.read(size))


def unpack(archive: Path, filename: str, into: Path, stop: threading.Event) -> list[str]:
    """Write the members of `archive`, whose real name is `filename`, and return their paths in `into`."""
    limit_bytes = max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * archive.stat().st_size)
    headers, contents = _Meter(filename, limit_bytes, stop), _Meter(filename, limit_bytes, stop)
    members = _zip(archive) if filename.lower().endswith(".zip") else _tar(archive, filename, headers)
    written = []
    try:
        for number, (name, stream) in enumerate(members):
            if number >= MAX_MEMBERS:
                raise _refused(filename, f"holds more than {MAX_MEMBERS} entries")
            path = into if name in (".", "./") else safe_paths.inside(into, name)
            if stream is None or not safe_paths.is_data(name):
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                while block := contents.count(stream.read(1024**2)):
                    file.write(block)
            written.append(str(path.relative_to(into)))
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise _refused(filename, "is damaged, or is not the archive that its name says") from None
    return list(dict.fromkeys(written))


def _tar(archive: Path, filename: str, meter: _Meter) -> Iterator[tuple[str, IO[bytes] | None]]:
    opener = next(opener for suffixes, opener in _TAR_OPENERS.items() if filename.lower().endswith(suffixes))
    with (
        opener(archive, "rb") as stream,
        tarfile.open(fileobj=cast(IO[bytes], _Metered(stream, meter)), mode="r|", bufsize=1024**2) as tar,
    ):
        for member in tar:
            yield member.name, tar.extractfile(member) if member.isreg() else None


def _zip(archive: Path) -> Iterator[tuple[str, IO[bytes] | None]]:
    with zipfile.ZipFile(archive) as zipped:
        for member in zipped.infolist():
            if member.is_dir() or stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG):
                yield member.filename, None
                continue
            with zipped.open(member) as stream:
                yield member.filename, stream


def _refused(filename: str, fault: str) -> YardError:
    return YardError("download_failed", f"The archive {filename} {fault}", "Check the entry's URL")
