"""Installs and deletions that run in the background, reported in LocalAI's shape."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Final

from gateway.errors import YardError, as_yard_error
from gateway.gallery.progress import Progress, Report
from gateway.units import format_bytes

log = logging.getLogger(__name__)

MAX_RUNNING: Final = 4
MAX_UNFINISHED: Final = 64
MAX_KEPT: Final = 512


@dataclass
class Job:
    subject: str
    is_deletion: bool
    # The id of the gallery entry or of the importable model, if it was asked for by one.
    source: str = ""
    uuid: str = field(default_factory=lambda: str(uuid.uuid4()))
    processed: bool = False
    error: YardError | None = None
    # The result of the compatibility check, which is known before the download starts.
    verdict: str = ""
    warnings: list[str] = field(default_factory=list)
    phase: str = "queued"
    percent: float = 0.0
    # The last report on a file's bytes.
    transfer: Progress = field(default_factory=lambda: Progress("downloading"))

    def note(self, progress: Progress) -> None:
        if progress.phase == "warning":
            self.warnings.append(progress.message)
            return
        self.phase = progress.phase
        if progress.phase == "checked":
            self.verdict = progress.message
        elif progress.phase == "downloading":
            self.transfer = progress
        if progress.phase in ("downloading", "converting", "quantizing"):
            self.percent = 100 * progress.share

    def describe(self) -> dict[str, Any]:
        transfer, is_done = self.transfer, self.processed and not self.error
        return {
            "uuid": self.uuid,
            "gallery_element_name": self.subject,
            "source": self.source,
            "deletion": self.is_deletion,
            "processed": self.processed,
            "cancelled": bool(self.error and self.error.code == "request_cancelled"),
            "error": self.error and str(self.error),
            "code": self.error and self.error.code,
            "message": f"error: {self.error}" if self.error else "completed" if is_done else "processing",
            "phase": "failed" if self.error else "done" if is_done else self.phase,
            "progress": 100 if is_done else round(self.percent, 1),
            "file_name": transfer.file,
            "file_size": format_bytes(transfer.total_bytes) if transfer.total_bytes else "",
            "downloaded_size": format_bytes(transfer.completed_bytes) if transfer.file else "",
            "verdict": self.verdict,
            "warnings": self.warnings,
        }


class Jobs:
    def __init__(self) -> None:
        self._jobs: dict[str, Job] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._turns = asyncio.Semaphore(MAX_RUNNING)

    def start(
        self,
        subject: str,
        work: Callable[[Report], Awaitable[object]],
        is_deletion: bool = False,
        source: str = "",
    ) -> Job:
        if len(self._tasks) >= MAX_UNFINISHED:
            cause = f"{MAX_UNFINISHED} gallery jobs are unfinished"
            raise YardError("queue_full", cause, "Wait for some to end", retry_after_s=10)
        if len(self._jobs) >= MAX_KEPT:
            del self._jobs[next(key for key, job in self._jobs.items() if job.processed)]
        job = Job(subject, is_deletion, source)
        self._jobs[job.uuid] = job
        task = self._tasks[job.uuid] = asyncio.create_task(self._run(job, work))
        task.add_done_callback(lambda _: self._finish(job))
        return job

    def all(self) -> list[Job]:
        return list(self._jobs.values())

    def find(self, job_id: str) -> Job:
        if job_id not in self._jobs:
            cause = f"There is no job {job_id[:80]!r}"
            raise YardError(
                "not_found", cause, "Jobs end with the server; /models/jobs lists the present ones"
            )
        return self._jobs[job_id]

    async def cancel(self, job_id: str) -> Job:
        job = self.find(job_id)
        if task := self._tasks.get(job_id):
            task.cancel()
            await asyncio.wait([task])
        return job

    async def aclose(self) -> None:
        await asyncio.gather(*map(self.cancel, list(self._tasks)))

    async def _run(self, job: Job, work: Callable[[Report], Awaitable[object]]) -> None:
        async with self._turns:
            await work(logged(job.subject, job.note))

    def _finish(self, job: Job) -> None:
        task = self._tasks.pop(job.uuid)
        if task.cancelled():
            job.error = YardError("request_cancelled", "The job was cancelled", "Start it again to resume")
        elif isinstance(failure := task.exception(), Exception):
            job.error = as_yard_error(failure)
            log.error("%s: %s", job.subject, job.error)
        job.processed = True


def logged(subject: str, then: Report = lambda progress: None) -> Report:
    """Log what an operator wants to see: compatibility, warnings, each quarter of a file, and the end."""
    last: object = None

    def report(progress: Progress) -> None:
        nonlocal last
        step = (progress.phase, progress.file, min(int(progress.share * 4), 3))
        if progress.phase == "warning":
            log.warning("%s: %s", subject, progress.message)
        elif progress.phase == "checked":
            log.info("%s", progress.message)
        elif progress.phase == "done":
            log.info("installed %s", progress.file)
        elif progress.phase not in ("resolving", "verifying", "writing") and step != last:
            last = step
            log.info("%s: %s %s (%.0f%%)", subject, progress.phase, progress.file, 100 * progress.share)
        then(progress)

    return report
