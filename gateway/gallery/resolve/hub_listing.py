"""The files of a Hugging Face repository, from the Hub or else from its cache."""

import asyncio
import json
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final
from urllib.parse import quote

from gateway.errors import YardError
from gateway.gallery.resolve import hub_cache
from gateway.gallery.resolve.plan import File
from gateway.net import hub_client, uris
from gateway.net.fetch import Fetcher, Refused, Transient
from gateway.net.url_policy import UrlPolicy
from gateway.settings import Settings

if TYPE_CHECKING:
    from huggingface_hub import HfApi

MAX_PAGES: Final = 50
MAX_JSON_BYTES: Final = 16 * 1024**2
# The operator chose the hub, so its URLs may be private even when a client names the repository.
_HUB_POLICY: Final = UrlPolicy(local_files=False, private_hosts=True)


@dataclass(frozen=True)
class Listing:
    repository: str
    # By path in the repository.
    files: dict[str, File]
    # Why the Hub was not asked or did not answer, if these are only the cached files.
    failure: YardError | None = None


async def listing_of(repository: str, revision: str, settings: Settings) -> Listing:
    if await asyncio.to_thread(hub_client.is_offline):
        failure = YardError("model_not_found", "HF_HUB_OFFLINE is set", hub_client.OFFLINE_REMEDY)
    else:
        try:
            return Listing(repository, await _from_hub(repository, revision, settings))
        except Transient as error:
            failure = error
    if not (cached := await asyncio.to_thread(hub_cache.snapshot, repository, revision)):
        cause = f"{failure.cause}, and the Hugging Face cache does not hold {repository} at {revision}"
        raise YardError(failure.code, cause, failure.remedy)
    files = {path: _file(repository, revision, path, it.sha256, it.size_bytes) for path, it in cached.items()}
    return Listing(repository, files, failure)


async def read_json(file: File, settings: Settings) -> Any:
    cached = await hub_cache.find(file, settings)
    if cached and cached.size_bytes <= MAX_JSON_BYTES:
        data = await asyncio.to_thread(cached.path.read_bytes)
    else:
        data = (await Fetcher(settings, file.policy).read(file.url, MAX_JSON_BYTES)).data
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise _not_a_hub(file.url) from None


async def _from_hub(repository: str, revision: str, settings: Settings) -> dict[str, File]:
    fetcher, pages = Fetcher(settings, _HUB_POLICY), 0

    async def read_page(url: str) -> tuple[bytes, str]:
        nonlocal pages
        if (pages := pages + 1) > MAX_PAGES:
            cause = f"The listing of {repository} has more than {MAX_PAGES} pages"
            raise YardError("request_too_large", cause, "Name one file, as hf://owner/repo/path")
        document = await fetcher.read(url, MAX_JSON_BYTES)
        return document.data, document.next_url

    def list_files(api: "HfApi") -> dict[str, File]:
        from huggingface_hub import RepoFile
        from huggingface_hub.errors import HFValidationError

        try:
            tree = api.list_repo_tree(repository, recursive=True, revision=revision)
            found = [(each.path, each.lfs, each.size) for each in tree if isinstance(each, RepoFile)]
        except HFValidationError:
            cause = f"{repository[:200]!r} cannot be the name of a Hugging Face repository"
            raise YardError("model_not_found", cause, "Check the name") from None
        except Refused as refusal:
            if refusal.answer != 404 or revision != "main":
                raise
            # Some mirrors offer only the older listing.
            siblings = api.model_info(repository, files_metadata=True).siblings or []
            found = [(each.rfilename, each.lfs, each.size or 0) for each in siblings]
        return {
            path: _file(repository, revision, path, lfs.sha256.lower() if lfs else "", int(size))
            for path, lfs, size in found
        }

    try:
        return await hub_client.call(list_files, read_page)
    except Refused as refusal:
        raise YardError(
            "model_not_found",
            f"Hugging Face does not show {repository} at {revision}: "
            f"{uris.shown(uris.hub_endpoint())} answered with {refusal.said}",
            "Check the name; for a private or gated repository, accept its terms and set HF_TOKEN",
        ) from None
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        raise _not_a_hub(f"{uris.hub_endpoint()}/{repository}") from None


def _file(repository: str, revision: str, path: str, sha256: str, size_bytes: int) -> File:
    url = f"{uris.hub_endpoint()}/{repository}/resolve/{quote(revision, safe='')}/{quote(path)}"
    # A gated repository masks its hashes with stars.
    return File(path, url, _HUB_POLICY, sha256 if re.fullmatch(r"[0-9a-f]{64}", sha256) else "", size_bytes)


def _not_a_hub(url: str) -> YardError:
    cause = f"{uris.shown(url)} did not answer with the JSON that Hugging Face sends"
    return YardError("download_failed", cause, "Check HF_ENDPOINT and any proxy")
