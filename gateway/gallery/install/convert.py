"""Run the converter. It loads native code, so it gets a process of its own."""

import asyncio
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backends.convert.support import Phase
from gateway import machine
from gateway.errors import YardError
from gateway.gallery.install.children import child

# The converter reports after each tensor, so this long a silence is a hang.
SILENCE_S = 600.0


@dataclass(frozen=True, slots=True)
class Converted:
    has_projector: bool


async def run_converter(
    source: Path,
    output: Path,
    *,
    quantize: str | None = None,
    mmproj: Path | None = None,
    options: Sequence[str] = (),
    on_progress: Callable[[Phase, float], None] = lambda phase, fraction: None,
) -> Converted:
    """Convert a snapshot folder or a GGJT file. Cancelling ends the child, which removes its output."""
    arguments = [str(source.absolute()), str(output.absolute()), *options]
    arguments += [f"--quantize={quantize}"] if quantize else []
    arguments += [f"--mmproj={mmproj.absolute()}"] if mmproj else []
    last: dict[str, Any] = {}
    command = [sys.executable, "-P", "-m", "backends.faults", "backends.convert", *arguments]
    oom_kills = machine.oom_kills()
    async with child(command) as (process, log_tail):
        assert process.stdout is not None
        try:
            while line := await asyncio.wait_for(process.stdout.readline(), SILENCE_S):
                with suppress(ValueError):
                    if isinstance(event := json.loads(line), dict):
                        last = event
                        if "phase" in event:
                            on_progress(event["phase"], event["fraction"])
            status = await asyncio.wait_for(process.wait(), SILENCE_S)
        except TimeoutError:
            cause = f"The converter made no progress for {SILENCE_S:g} s"
            raise YardError("worker_stalled", cause, "Check the disk and the free memory") from None
        if "error" in last:
            raise YardError(last["error"]["code"], last["error"]["cause"], last["error"]["remedy"])
        if status or "result" not in last:
            # The fleet is slow to import, and the command needs it only here.
            from gateway.fleet.crashes.postmortem import examine_child

            diagnosis, _ = examine_child("converter", status, await log_tail, oom_kills)
            raise YardError("worker_crashed", f"The converter {diagnosis.cause}", diagnosis.remedy)
    return Converted(has_projector=last["result"]["mmproj"])
