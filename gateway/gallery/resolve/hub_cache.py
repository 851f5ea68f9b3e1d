"""What the Hugging Face cache already holds. Nothing here changes the cache."""

import asyncio
import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from gateway.gallery.resolve.plan import File
from gateway.net import hub_client, uris
from gateway.net.fetch import Fetcher, Refused, Transient
from gateway.settings import Settings

# Larger files are in Git LFS, where the cache names them by their SHA-256.
MAX_HASHED_BYTES: Final = 32 * 1024**2
_SHA256: Final = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class CachedFile:
    path: Path
    size_bytes: int
    # Empty if the cache does not say.
    sha256: str


def snapshot(repository: str, revision: str) -> dict[str, CachedFile]:
    """The cached files of one revision, by their paths in the repository. It blocks."""
    from huggingface_hub import constants, scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    with suppress(CacheNotFound, OSError, ValueError):
        for repo in scan_cache_dir(constants.HF_HUB_CACHE).repos:
            if (repo.repo_type, repo.repo_id) != ("model", repository):
                continue
            for each in repo.revisions:
                if revision in (each.commit_hash, *each.refs):
                    paths = sorted(file.file_path for file in each.files)
                    return {path.relative_to(each.snapshot_path).as_posix(): _read(path) for path in paths}
    return {}


async def find(file: File, settings: Settings) -> CachedFile | None:
    """The cache's copy of `file`, unless the Hub has a newer one. The caller verifies its hash."""
    if not uris.hub_file(file.url) or not (cached := await asyncio.to_thread(_look_up, file)):
        return None
    if file.size_bytes not in (0, cached.size_bytes):
        return None
    if file.sha256:
        return cached if cached.sha256 in ("", file.sha256) else None
    if hub_client.is_offline():
        return cached
    try:
        async with Fetcher(settings, file.policy).open(file.url, method="HEAD") as opened:
            etag = opened.response.headers.get("etag", "").removeprefix("W/").strip('"')
    except Transient:
        return cached
    except Refused:
        return None
    if opened.sha256 and cached.sha256 in ("", opened.sha256):
        return CachedFile(cached.path, cached.size_bytes, opened.sha256)
    return cached if etag == _blob_name(cached.path) else None


def _look_up(file: File) -> CachedFile | None:
    from huggingface_hub import constants, try_to_load_from_cache
    from huggingface_hub.file_download import repo_folder_name

    repository, revision, path = uris.hub_file(file.url) or ("", "", "")
    with suppress(OSError, ValueError):
        home = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"))
        # Any revision's copy will do if it has the right hash.
        if file.sha256 and (blob := home / "blobs" / file.sha256).is_file():
            return CachedFile(blob, blob.stat().st_size, file.sha256)
        if isinstance(found := try_to_load_from_cache(repository, path, revision=revision), str):
            return _read(Path(found))
    return None


def _read(path: Path) -> CachedFile:
    size_bytes, name = path.stat().st_size, _blob_name(path)
    if _SHA256.fullmatch(name):
        return CachedFile(path, size_bytes, name)
    is_small = size_bytes <= MAX_HASHED_BYTES
    return CachedFile(path, size_bytes, hashlib.sha256(path.read_bytes()).hexdigest() if is_small else "")


def _blob_name(path: Path) -> str:
    """A snapshot's file links to a blob that is named by its ETag."""
    return Path(os.readlink(path)).name if path.is_symlink() else path.name
