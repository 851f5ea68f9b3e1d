"""What was installed, kept in the models folder so that it moves with the models."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Final

from gateway.files import write_atomically
from gateway.gallery.folder import OWN_FOLDER
from gateway.net.url_policy import UrlPolicy

VERSION: Final = 1


@dataclass(frozen=True)
class Origin:
    """Where a file came from. It is valid only while the file's size and modification time still match."""

    filename: str
    # The digest of a URL, which may hold a password, or a conversion's source.
    source: str
    sha256: str
    size_bytes: int
    modified_ns: int
    # What an archive held.
    members: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Record:
    """One install of a model."""

    name: str
    # The digests of the requests that gave exactly this install.
    requests: list[str]
    files: list[str]
    # The config and the templates as they were written, by digest, so that an edit shows.
    texts: dict[str, str]
    # For each URI in the config, the fields of its UrlPolicy. The name is part of the stored format.
    reaches: dict[str, dict[str, bool]]

    def url_policies(self) -> dict[str, UrlPolicy]:
        return {uri: UrlPolicy(**policy) for uri, policy in self.reaches.items()}


class Records:
    """A record that is damaged, or of another version, counts as absent."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def model(self, name: str) -> Record | None:
        return _record(self._path("models", name))

    def models(self) -> list[Record]:
        paths = sorted((self.folder / OWN_FOLDER / "models").glob("*.json"))
        return [record for path in paths if (record := _record(path))]

    def is_complete(self, record: Record) -> bool:
        """Whether all that the install brought is there. An edited config counts; changed weights do not."""
        origins = ((name, self.origin(name)) for name in record.files)
        has_files = all(self._has_recorded_size(name, origin) for name, origin in origins)
        return has_files and all((self.folder / name).is_file() for name in record.texts)

    def is_unedited(self, record: Record) -> bool:
        """Whether its config and templates are as the install wrote them."""
        with suppress(OSError):
            return all(digest((self.folder / name).read_bytes()) == was for name, was in record.texts.items())
        return False

    def origin(self, filename: str) -> Origin | None:
        with suppress(TypeError):
            return Origin(**_read(self._path("files", filename)))
        return None

    def is_untouched(self, origin: Origin) -> bool:
        with suppress(OSError):
            status = (self.folder / origin.filename).stat()
            return (status.st_size, status.st_mtime_ns) == (origin.size_bytes, origin.modified_ns)
        return False

    def save_model(self, record: Record) -> None:
        _write(self._path("models", record.name), asdict(record))

    def save_origin(self, filename: str, source: str, sha256: str, members: list[str]) -> None:
        status = (self.folder / filename).stat()
        origin = Origin(filename, source, sha256, status.st_size, status.st_mtime_ns, members)
        _write(self._path("files", filename), asdict(origin))

    def forget_model(self, name: str) -> None:
        self._path("models", name).unlink(missing_ok=True)

    def forget_origin(self, filename: str) -> None:
        self._path("files", filename).unlink(missing_ok=True)

    def _has_recorded_size(self, filename: str, origin: Origin | None) -> bool:
        # The time is not compared, since copying the folder changes it and a copy must start offline.
        path = self.folder / filename
        return path.is_file() and (origin is None or origin.size_bytes == path.stat().st_size)

    def _path(self, kind: str, key: str) -> Path:
        return self.folder / OWN_FOLDER / kind / f"{digest(key)[:32]}.json"


def digest(data: str | bytes) -> str:
    return hashlib.sha256(data.encode(errors="replace") if isinstance(data, str) else data).hexdigest()


def _record(path: Path) -> Record | None:
    with suppress(TypeError):
        return Record(**_read(path))
    return None


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(fields := json.loads(path.read_bytes()), dict) and fields.pop("version", 0) == VERSION:
            return fields
    return {}


def _write(path: Path, fields: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps({"version": VERSION, **fields}).encode())
