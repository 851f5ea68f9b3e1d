"""What an install will fetch and write, known before any of it is done."""

from dataclasses import dataclass, field
from typing import Any

from gateway.net.url_policy import UrlPolicy


@dataclass(frozen=True, slots=True)
class File:
    # Relative to the models folder.
    filename: str
    url: str
    policy: UrlPolicy
    sha256: str = ""
    # Zero when it is not known.
    size_bytes: int = 0
    # The installer chose this name, so an existing file with the same name may be the user's own.
    is_name_generated: bool = False


@dataclass(frozen=True, slots=True)
class Conversion:
    """Weights that are made here from a safetensors repository."""

    filename: str
    # Repository, revision and quantisation: what tells one result from another.
    source: str
    quantize: str
    snapshot: tuple[File, ...]
    # An estimate of the result.
    size_bytes: int
    # The projector's file name, for a model that reads pictures.
    mmproj: str = ""

    @property
    def filenames(self) -> list[str]:
        return [self.filename, self.mmproj] if self.mmproj else [self.filename]


@dataclass
class Artifacts:
    """The files that an install downloads, and those that it makes by conversion."""

    files: list[File] = field(default_factory=list)
    conversions: list[Conversion] = field(default_factory=list)

    def add(self, other: "Artifacts") -> None:
        """Add the artifacts of `other`, except those whose file names are taken."""
        taken = set(self.filenames)
        self.files += [file for file in other.files if file.filename not in taken]
        self.conversions += [each for each in other.conversions if each.filename not in taken]

    @property
    def filenames(self) -> list[str]:
        made = [name for conversion in self.conversions for name in conversion.filenames]
        return [*(file.filename for file in self.files), *made]


@dataclass
class Plan:
    name: str
    # Empty for an entry that only brings files.
    config: dict[str, Any]
    artifacts: Artifacts
    # Template text by file name.
    templates: dict[str, str] = field(default_factory=dict)
    # The URL policy for each URI that the config names. It also applies when the file is fetched again.
    url_policies: dict[str, UrlPolicy] = field(default_factory=dict)
    # The total size of the files, as the entry states it.
    stated_bytes: int = 0
