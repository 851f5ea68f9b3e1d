"""Stages a set of files under hidden names, then moves them all into the models folder together."""

import asyncio
import shutil
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Final

from gateway.catalog import safe_paths
from gateway.errors import YardError
from gateway.gallery import archives, folder
from gateway.gallery.folder import in_thread
from gateway.gallery.install.convert import run_converter
from gateway.gallery.install.download import Download
from gateway.gallery.install.lock import exclusive
from gateway.gallery.install.manifest import Records, digest
from gateway.gallery.progress import Progress, Report
from gateway.gallery.resolve import hub_cache
from gateway.gallery.resolve.plan import Artifacts, Conversion, File
from gateway.net.fetch import Fetcher
from gateway.net.url_policy import OPERATOR
from gateway.settings import Settings

SIZE_QUERIES_AT_ONCE: Final = 8


@dataclass(frozen=True)
class Sizes:
    """These count only the files whose hosts state a size."""

    download_bytes: int
    # The peak disk space that the install needs.
    disk_bytes: int
    weights_bytes: int
    # What the Hugging Face cache holds, which is not downloaded.
    cached_bytes: int


class Staging:
    """Call `find_missing`, then `stage` and `commit` within `locked`."""

    def __init__(self, artifacts: Artifacts, settings: Settings, report: Report) -> None:
        self._artifacts, self._settings, self._report = artifacts, settings, report
        self._folder, self._records = settings.models_path, Records(settings.models_path)
        self.missing = Artifacts()
        self._redo = False
        # Archives that are there already, and need only be unpacked.
        self._packed: set[str] = set()
        self._commits: list[Callable[[], None]] = []

    async def find_missing(self, redo: bool = False) -> None:
        """Find what is not in place. A read-only folder passes. `redo` trusts only what the records know."""
        self._redo = redo
        self.missing = Artifacts(
            [file for file in self._artifacts.files if not await self._is_in_place(file)],
            [each for each in self._artifacts.conversions if not self._is_converted(each)],
        )

    async def sizes(self) -> Sizes:
        limit = asyncio.Semaphore(SIZE_QUERIES_AT_ONCE)

        async def measured(file: File, home: Path) -> Sizes:
            download = self._download(file, home)
            async with limit:
                if cached := await hub_cache.find(file, self._settings):
                    is_linked = cached.path.stat().st_dev == folder.device(self._folder)
                    return Sizes(
                        0, 0 if is_linked else cached.size_bytes, cached.size_bytes, cached.size_bytes
                    )
                size = file.size_bytes or await Fetcher(self._settings, file.policy).size(file.url)
            left = max(size - download.kept_bytes(), 0)
            return Sizes(left, left, size, 0)

        wanted = [file for file in self.missing.files if file.filename not in self._packed]
        present = [self._folder / file.filename for file in self._artifacts.files if file not in wanted]
        inputs = [
            (file, self._work_dir(conversion.source))
            for conversion in self.missing.conversions
            for file in conversion.snapshot
            if not (self._work_dir(conversion.source) / file.filename).exists()
        ]
        places = [*((file, self._folder) for file in wanted), *inputs]
        sizes = await asyncio.gather(*(measured(file, home) for file, home in places))
        return Sizes(
            download_bytes=sum(each.download_bytes for each in sizes),
            disk_bytes=sum(each.disk_bytes for each in sizes)
            + sum(each.size_bytes for each in self.missing.conversions),
            weights_bytes=sum(each.weights_bytes for each in sizes[: len(wanted)])
            + sum(path.stat().st_size for path in present)
            + sum(each.size_bytes for each in self._artifacts.conversions),
            cached_bytes=sum(each.cached_bytes for each in sizes),
        )

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """Lock the missing files. Taking the locks in one order rules out a deadlock."""
        keys = {*self.missing.filenames, *(conversion.source for conversion in self.missing.conversions)}
        async with AsyncExitStack() as locks:
            for key in sorted(keys):
                waiting = partial(self._report, Progress("waiting", key))
                await locks.enter_async_context(exclusive(self._folder, key, waiting))
            # The previous holder of a lock may have downloaded them.
            self.missing = Artifacts(
                [file for file in self.missing.files if not self._is_known(file)],
                [each for each in self.missing.conversions if not self._is_converted(each)],
            )
            yield

    async def stage(self) -> None:
        for file in self.missing.files:
            await self._stage_file(file)
        for conversion in self.missing.conversions:
            await self._stage_conversion(conversion)

    def replaced(self) -> list[str]:
        """The existing files that this install would overwrite."""
        names = (name for name in self.missing.filenames if name not in self._packed)
        return [name for name in names if (self._folder / name).exists()]

    def commit(self) -> None:
        for commit in self._commits:
            commit()

    def _download(self, file: File, home: Path) -> Download:
        return Download(file, safe_paths.inside(home, file.filename), self._settings, self._report)

    def _work_dir(self, key: str) -> Path:
        """A hidden folder on the same disk, for archives and checkpoints that are being processed."""
        return self._folder / folder.OWN_FOLDER / "work" / digest(key)[:32]

    def _is_known(self, file: File) -> bool:
        """Whether the records show that the file is the right one, so that it need not be hashed."""
        origin = self._records.origin(file.filename)
        if origin is None or not self._records.is_untouched(origin):
            return False
        is_same = origin.sha256 == file.sha256 if file.sha256 else origin.source == digest(file.url)
        return is_same and all((self._folder / member).is_file() for member in origin.members)

    async def _is_in_place(self, file: File) -> bool:
        if self._is_known(file):
            return True
        origin = self._records.origin(file.filename)
        if origin and not file.sha256 and origin.source == digest(file.url):
            file = replace(file, sha256=origin.sha256)
        if origin and self._records.is_untouched(origin) and origin.sha256 != file.sha256:
            return False
        if self._redo and not file.sha256:
            return False
        if not await self._download(file, self._folder).is_in_place():
            return False
        if archives.is_archive(file.filename):
            self._packed.add(file.filename)
            return origin is not None and all((self._folder / name).is_file() for name in origin.members)
        if file.sha256:
            with suppress(OSError):
                self._records.save_origin(file.filename, digest(file.url), file.sha256, [])
        return True

    def _is_converted(self, conversion: Conversion) -> bool:
        origin = self._records.origin(conversion.filename)
        paths = [self._folder / name for name in conversion.filenames]
        if not all(path.is_file() for path in paths):
            return False
        is_ours = origin and (origin.source, origin.size_bytes) == (
            conversion.source,
            paths[0].stat().st_size,
        )
        return bool(is_ours) if origin else not self._redo

    async def _stage_file(self, file: File) -> None:
        itself = replace(file, url=f"file://{self._folder / file.filename}", policy=OPERATOR)
        download = self._download(itself if file.filename in self._packed else file, self._folder)
        await download.stage()
        members = await self._stage_archive(download) if archives.is_archive(file.filename) else []

        def commit() -> None:
            download.commit()
            self._records.save_origin(file.filename, digest(file.url), download.sha256, members)

        self._commits.append(commit)

    async def _stage_archive(self, download: Download) -> list[str]:
        """Unpack the archive, and return the paths that its members will have beside it."""
        filename, stop = download.file.filename, threading.Event()
        work_dir = self._work_dir(filename)
        self._report(Progress("unpacking", filename))
        try:
            await in_thread(partial(shutil.rmtree, work_dir, ignore_errors=True))
            unpack = partial(archives.unpack, download.partial, filename, work_dir, stop)
            names = await in_thread(unpack, on_cancel=stop.set)
            moves = {name: str(PurePosixPath(filename).parent / name) for name in names}
            for member in moves.values():
                safe_paths.data_path(self._folder, member)
        except BaseException as error:
            shutil.rmtree(work_dir, ignore_errors=True)
            if isinstance(error, YardError):
                download.discard()
            raise
        self._commits.append(partial(self._move_into_place, work_dir, moves))
        return list(moves.values())

    async def _stage_conversion(self, conversion: Conversion) -> None:
        work_dir = self._work_dir(conversion.source)
        for file in conversion.snapshot:
            download = self._download(file, work_dir)
            if not await download.is_in_place():
                await download.stage()
                await in_thread(download.commit)
        moves = dict(zip(("out/weights", "out/projector"), conversion.filenames, strict=False))
        (work_dir / "out").mkdir(exist_ok=True)
        try:
            await run_converter(
                work_dir,
                work_dir / "out/weights",
                quantize=conversion.quantize,
                mmproj=work_dir / "out/projector" if conversion.mmproj else None,
                on_progress=lambda phase, part: self._report(
                    Progress(phase, conversion.filename, fraction=part)
                ),
            )
        except YardError as error:
            # A refused model would be refused again. After other failures, keep the files for a retry.
            if error.code == "invalid_request":
                await in_thread(partial(shutil.rmtree, work_dir, ignore_errors=True))
            cause = error.cause.replace(str(work_dir), conversion.source.partition("@")[0])
            raise YardError(error.code, cause, error.remedy) from None

        def commit() -> None:
            self._move_into_place(work_dir, moves)
            for filename in conversion.filenames:
                self._records.save_origin(filename, conversion.source, "", [])

        self._commits.append(commit)

    def _move_into_place(self, work_dir: Path, moves: dict[str, str]) -> None:
        for name, filename in moves.items():
            target = safe_paths.data_path(self._folder, filename)
            target.parent.mkdir(parents=True, exist_ok=True)
            (work_dir / name).replace(target)
        shutil.rmtree(work_dir, ignore_errors=True)
