"""The names that a download or an install may write in the models folder, for `check` and `pull` alike."""

import os
import re
from pathlib import Path, PurePosixPath

from gateway.errors import YardError

# A downloaded config would skip the checks on configs, and code could be run by something else.
_ACTIVE_SUFFIXES = (".yaml", ".yml", ".py", ".pyc", ".so", ".sh", ".env")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def model_name(text: str) -> str:
    """`text` as a name that is safe in file names. As in LocalAI, `/` becomes `__`."""
    name = text.strip().replace("/", "__")
    is_path = ".." in text.split("/") or text.strip().startswith((".", "/"))
    if not name or is_path or "\\" in name or _UNPRINTABLE.search(name) or len(name.encode()) > 180:
        raise YardError(
            "invalid_request",
            f"{text[:200]!r} cannot be a model's name",
            "Use up to 180 printable characters that do not spell a path or start with a dot",
            param="name",
        )
    return name


def inside(folder: Path, relative: str) -> Path:
    """The path of `relative`, which must stay in `folder` even through links."""
    parts = PurePosixPath(relative.replace("\\", "/")).parts
    plain = parts and parts[0] != "/" and ".." not in parts and not _UNPRINTABLE.search(relative)
    if plain and all(len(part.encode()) <= 230 for part in parts) and len(relative) <= 1024:
        path = folder.joinpath(*parts)
        if Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
            return path
    raise YardError(
        "invalid_request",
        f"The path {relative[:200]!r} does not stay inside the models folder",
        "Use a short relative path, with no `..` and no link to a place outside the models folder",
    )


def is_data(relative: str) -> bool:
    parts = PurePosixPath(relative.replace("\\", "/").lower()).parts
    return not any(part.startswith(".") or part.endswith(_ACTIVE_SUFFIXES) for part in parts)


def data_path(folder: Path, relative: str) -> Path:
    """The path for a downloaded file. Raises YardError if it may not be written there."""
    path = inside(folder, relative)
    if not is_data(relative):
        raise YardError(
            "invalid_request",
            f"{relative!r} would be a config, a program or a hidden file, which may not be downloaded",
            "Give the file another name",
        )
    return path


def is_inside(folder: Path, name: str) -> bool:
    """Whether `name`, with every link followed, stays under `folder`."""
    try:
        return Path(os.path.realpath(folder / name)).is_relative_to(os.path.realpath(folder))
    except ValueError:
        return False
