"""Fetch one file into a hidden partial file beside its place: resumed, retried and verified."""

import hashlib
import json
import os
import re
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from gateway.errors import YardError
from gateway.files import write_atomically
from gateway.gallery import folder
from gateway.gallery.folder import in_thread
from gateway.gallery.install.chunks import REPORT_EVERY_S, batched, blocks
from gateway.gallery.progress import Phase, Progress, Report
from gateway.gallery.resolve import hub_cache
from gateway.gallery.resolve.plan import File
from gateway.net import uris, url_policy
from gateway.net.fetch import Fetcher, Opened, Refused, Transient, is_encoded, retrying
from gateway.settings import Settings

# A body of unstated length is cut off before it takes the last of the disk.
RESERVE_BYTES = 256 * 1024**2
# The Hub's CDN refuses to send more than 50 GB in one response.
RANGE_BYTES = 20 * 1000**3
# A smaller cached file is copied. It may be text, and an edit through a link would change the cache.
MIN_LINKED_BYTES = 1024**2


class Download:
    """The caller holds the lock on `target` from `stage` to `commit`."""

    def __init__(self, file: File, target: Path, settings: Settings, report: Report) -> None:
        self.file, self.target = file, target
        self.partial = target.with_name(f".{target.name}.partial")
        # Says what the partial file is a part of, so that a resume never joins two different files.
        self._note_path = target.with_name(f".{target.name}.resume")
        self._fetcher, self._report = Fetcher(settings, file.policy), report
        self._sha256, self._total_bytes, self._validator = file.sha256, file.size_bytes, ""
        self._hash, self._hashed_bytes = hashlib.sha256(), 0
        self._resumed = False
        self._reported_at = 0.0

    async def is_in_place(self) -> bool:
        """Whether the file is there already, with the right hash if one is given."""
        if not self.target.is_file():
            return False
        if self.file.size_bytes not in (0, self.target.stat().st_size):
            return False
        if not self.file.sha256:
            return True
        await self._hash_file(self.target)
        return self._hash.hexdigest() == self.file.sha256

    async def stage(self) -> None:
        """Complete and verify the partial file. After most failures it stays, to be resumed."""
        self.target.parent.mkdir(parents=True, exist_ok=True)
        self._read_note()
        try:
            if await self._take_cached():
                return
            await retrying(self._transfer, self.kept_bytes)
            if not self._matches() and self._resumed:
                self.discard()
                await retrying(self._transfer, self.kept_bytes)
        except BaseException as error:
            is_full = isinstance(error, OSError) or getattr(error, "code", "") == "disk_full"
            if is_full or not self.kept_bytes():
                self.discard()
            raise
        self._report_progress("verifying", self._hashed_bytes, now=True)
        if not self._matches():
            self.discard()
            raise YardError(
                "download_failed",
                f"{self.file.filename} has the SHA-256 {self.sha256}, but {self._sha256} was expected",
                f"The gallery entry may be stale, or the file was swapped at {uris.shown(self.file.url)}; "
                "correct the entry and install again",
            )

    @property
    def sha256(self) -> str:
        """Of what was staged."""
        return self._hash.hexdigest()

    def commit(self) -> None:
        with self.partial.open("rb") as file:
            os.fsync(file.fileno())
        self.partial.replace(self.target)
        # A rename leaves both names if they link to one cached file.
        self.discard()

    def discard(self) -> None:
        self.partial.unlink(missing_ok=True)
        self._note_path.unlink(missing_ok=True)
        self._total_bytes, self._validator, self._resumed = self.file.size_bytes, "", False

    def _matches(self) -> bool:
        return self._sha256 in ("", self._hash.hexdigest())

    def kept_bytes(self) -> int:
        return self.partial.stat().st_size if self.partial.exists() else 0

    async def _take_cached(self) -> bool:
        """Stage the Hugging Face cache's copy, if it has a sound one."""
        if not (cached := await hub_cache.find(self.file, self._fetcher.settings)):
            return False
        total_bytes, self._total_bytes = self._total_bytes, cached.size_bytes
        await self._hash_file(cached.path)
        if (self.file.sha256 or cached.sha256) not in ("", self.sha256):
            self._report(Progress("warning", message=f"{cached.path} is damaged or old, and is not used"))
            self._total_bytes = total_bytes
            return False
        # Without a note, no later download appends to the link.
        self.discard()
        self._total_bytes = cached.size_bytes
        if cached.size_bytes >= MIN_LINKED_BYTES:
            with suppress(OSError):
                os.link(cached.path.resolve(), self.partial)
        if not self.partial.exists():
            await self._append(blocks(cached.path), phase="verifying")
        self._report_progress("verifying", cached.size_bytes, now=True)
        return True

    async def _transfer(self) -> None:
        if source := url_policy.local_file(self.file.url, self.file.policy, self._fetcher.settings):
            self.discard()
            self._total_bytes = source.stat().st_size
            await self._append(blocks(source))
            return
        # Before the request: a host would not wait while gigabytes are read back.
        await self._hash_file(self.partial)
        kept = self.kept_bytes()
        self._resumed = kept > 0
        if kept and kept == self._total_bytes and self._sha256:
            return
        # The Hub takes ranges for any file, and one of unknown size may be too large to come whole.
        is_sized_by_range = not self._total_bytes and uris.hub_file(self.file.url) is not None
        try:
            await self._request(RANGE_BYTES if is_sized_by_range else 0)
        except Refused as refusal:
            if refusal.answer != 416 or not (kept or is_sized_by_range):
                raise
            self.discard()
            await self._request()
        while self._hashed_bytes < self._total_bytes:
            await self._request()

    async def _request(self, length: int = 0) -> None:
        """Append the rest of the file, or as much as one response may hold."""
        kept = self.kept_bytes()
        length = RANGE_BYTES if self._total_bytes - kept > RANGE_BYTES else length
        headers = {"range": f"bytes={kept}-{kept + length - 1 if length else ''}"} if kept or length else {}
        if kept and self._validator:
            headers["if-range"] = self._validator
        async with self._fetcher.open(self.file.url, headers) as opened:
            end = self._accept(opened, kept)
            await in_thread(self._write_note)
            async with aclosing(batched(opened.response.aiter_raw())) as chunks:
                await self._append(chunks, end if length else 0)

    def _accept(self, opened: Opened, kept: int) -> int:
        """Check that the response continues the partial file, or else start again. Returns where it ends."""
        headers, where = opened.response.headers, uris.shown(self.file.url)
        if is_encoded(opened) and not self.file.filename.endswith("gz"):
            cause = f"{where} came compressed, which was not asked for"
            raise YardError("download_failed", cause, "Use a host that sends the file as it is")
        etag = headers.get("etag", "")
        validator = (etag if not etag.startswith("W/") else "") or headers.get("last-modified", "")
        if opened.response.status_code == 206:
            span = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", headers.get("content-range", ""))
            changed = not self._sha256 and self._validator not in ("", validator)
            start, last, total = map(int, span.groups()) if span else (-1, 0, 0)
            if not kept == start <= last < total or self._total_bytes not in (0, total) or changed:
                self.discard()
                raise Transient(f"{where} sent another part of the file than was asked for")
            self._total_bytes, end = total, last + 1
        else:
            self.discard()
            self._total_bytes = end = opened.length or self.file.size_bytes
        self._validator = validator if validator.isascii() else ""
        self._sha256 = self.file.sha256 or opened.sha256
        return end

    async def _append(self, chunks: AsyncIterator[bytes], end: int = 0, phase: Phase = "downloading") -> None:
        """Write `chunks`, which must reach `end`, or else the end of the file."""
        done = self.kept_bytes()
        if not done:
            self._hash, self._hashed_bytes = hashlib.sha256(), 0
        folder.require_space(self.target.parent, self._total_bytes - done)
        self._report_progress(phase, done, now=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        with open(os.open(self.partial, flags, 0o644), "ab") as file:
            async for chunk in chunks:
                if self._total_bytes and self._hashed_bytes + len(chunk) > self._total_bytes:
                    self.discard()
                    cause = f"{uris.shown(self.file.url)} is longer than its stated {self._total_bytes} bytes"
                    raise YardError("download_failed", cause, "Check the URL; a gallery entry may be stale")
                await in_thread(partial(self._write, file, chunk))
                self._report_progress(phase, self._hashed_bytes)
        if self._hashed_bytes < (end or self._total_bytes):
            raise Transient(f"{uris.shown(self.file.url)} ended after {self._hashed_bytes} bytes")
        self._total_bytes = self._total_bytes or self._hashed_bytes
        self._report_progress(phase, self._hashed_bytes, now=True)

    def _write(self, file: BinaryIO, chunk: bytes) -> None:
        if not self._total_bytes:
            folder.require_space(self.target.parent, RESERVE_BYTES)
        file.write(chunk)
        # What has arrived must survive a kill.
        file.flush()
        self._hash.update(chunk)
        self._hashed_bytes += len(chunk)

    async def _hash_file(self, path: Path) -> None:
        self._hash, self._hashed_bytes = hashlib.sha256(), 0
        if path.exists():
            async for block in blocks(path):
                await in_thread(partial(self._hash.update, block))
                self._hashed_bytes += len(block)
                self._report_progress("verifying", self._hashed_bytes)

    def _identity(self) -> str:
        return self.file.sha256 or hashlib.sha256(self.file.url.encode()).hexdigest()

    def _read_note(self) -> None:
        with suppress(OSError, ValueError, LookupError, TypeError):
            note = json.loads(self._note_path.read_bytes())
            if note["version"] == 1 and note["identity"] == self._identity():
                self._total_bytes, self._validator = int(note["total_bytes"]), str(note["validator"])
                return
        self.discard()

    def _write_note(self) -> None:
        note = {"identity": self._identity(), "total_bytes": self._total_bytes, "validator": self._validator}
        write_atomically(self._note_path, json.dumps({"version": 1, **note}).encode())

    def _report_progress(self, phase: Phase, completed_bytes: int, now: bool = False) -> None:
        if now or time.monotonic() - self._reported_at >= REPORT_EVERY_S:
            self._reported_at = time.monotonic()
            self._report(
                Progress(phase, self.file.filename, self._sha256, completed_bytes, self._total_bytes)
            )
