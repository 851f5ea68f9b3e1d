"""Starts workers without the optional CPU paths that have crashed, and records which those are."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from gateway.catalog import Model
from gateway.catalog.backends import BUILT_IN
from gateway.errors import YardError
from gateway.fleet.crashes.diagnosis import NativeFault
from gateway.fleet.crashes.postmortem import Outcome
from gateway.fleet.fallback.optional_paths import PATHS
from gateway.fleet.fallback.store import Fallback, Fallbacks
from gateway.fleet.launch.launcher import Exit
from gateway.fleet.snapshot import WorkerSnapshot

# The signals of a bad instruction or address. SIGABRT is left out, since a failed check states its own cause.
_SIGNALS = ("SIGILL", "SIGSEGV", "SIGBUS")
# Frames that do not show which library was at work: those of no file, and of the C and OpenMP runtimes.
_GENERIC_FRAME = re.compile(r"^\+|\blib(c|pthread|g?omp)[.-]")
# These failures lead to a native fault on any path, so they do not count against an optional one.
_OTHER_CAUSES = ("out_of_memory", "gpu_out_of_memory", "damaged_weights")


@dataclass(frozen=True)
class Recovery:
    """The action that is taken after one crash."""

    # The optional CPU paths that the next worker will not use.
    disabled: tuple[str, ...] = ()
    # Earlier fallbacks that this crash has shown to be no help.
    withdrawn: tuple[Fallback, ...] = ()
    remedy: str = ""

    def amend(self, outcome: Outcome) -> Outcome:
        """The report and the error, with this remedy in place of the diagnosis's."""
        report, error = outcome.report | {"disabled_paths": list(self.disabled)}, outcome.error
        if self.remedy:
            report["remedy"] = self.remedy
            error = YardError(error.code, error.cause, f"{self.remedy}. Crash report: {report['id']}")
        return outcome._replace(report=report, error=error)


def fallbacks_for(model: Model, build_id: str, fallbacks: Fallbacks) -> list[Fallback]:
    """The fallbacks that apply to a new worker of this model and build."""
    return [each for each in fallbacks.read() if each.build_id == build_id and _may_disable(model, each.name)]


def after_crash(worker: WorkerSnapshot, exit: Exit, outcome: Outcome, fallbacks: Fallbacks) -> Recovery:
    model, build_id, node = worker.model, worker.build_id, worker.node
    report, fault = outcome.report, _own_fault(outcome, exit)
    if not fault or build_id is None or node is None or not _is_llama(model) or worker.files_changed():
        return Recovery()
    names = suspects(fault, exit.optional_paths)
    if disabled := tuple(name for name in names if _may_disable(model, name)):
        fallbacks.add(
            Fallback(name, build_id, node, model.name, fault.signal, report["id"]) for name in disabled
        )
        titles = " and ".join(PATHS[name].title for name in disabled)
        remedy = f"Send the request again, as the model now starts without {titles}; see `llamayard doctor`"
        return Recovery(disabled, remedy=remedy)
    if names:
        keys = " and ".join(f"`{name}: true`" for name in names)
        return Recovery(remedy=f"Remove {keys} from {model.path}, so that the model can start without it")
    applied = [each.name for each in worker.fallbacks]
    return Recovery(withdrawn=tuple(fallbacks.withdraw(model.name, fault.signal, applied)))


def suspects(fault: NativeFault, in_use: Iterable[str]) -> list[str]:
    """The paths that may have caused the fault. A path is cleared only by a stack that leads elsewhere."""
    if fault.signal not in _SIGNALS:
        return []
    frames = [frame for frame in fault.frames if not _GENERIC_FRAME.search(frame)]
    # ggml calls the attention kernel, so only the innermost of the paths' libraries counts.
    inner = next((each for each in frames if any(path.library in each for path in PATHS.values())), "")
    return [name for name in in_use if not frames or PATHS[name].library in inner]


def _own_fault(outcome: Outcome, exit: Exit) -> NativeFault | None:
    diagnosis = outcome.report["diagnosis"]
    if diagnosis in _OTHER_CAUSES:
        return None
    # A signal from outside can arrive while a thread holds a lock, and then its handler hangs.
    if outcome.fault or exit.stacks_cut_short:
        return outcome.fault
    # Without glibc a worker cannot say who sent its signal. People send SIGSEGV, but hardly SIGILL.
    return NativeFault("SIGILL", "", "", ()) if diagnosis == "sigill" else None


def _is_llama(model: Model) -> bool:
    """Another backend may log as llama.cpp does, but need not obey the switch."""
    return model.entry == BUILT_IN["llama"].entry


def _may_disable(model: Model, name: str) -> bool:
    """True if the config does not set this path on or off itself."""
    return _is_llama(model) and not model.spec.llama.HasField(name)  # type: ignore[arg-type]
