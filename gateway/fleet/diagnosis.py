"""From the evidence of a failure to its cause and remedy. The first row that fits wins."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from gateway.fleet.launcher import Exit, Inspection

# Older lines of the log are about work that the worker survived.
RECENT_LINES = 25
_EXTERNAL_ENDING = (
    r"^The (external backend .*(?:died of|exited with|broke the connection|no longer answers).*)"
)


@dataclass(frozen=True)
class Evidence:
    exit: Exit
    loading: bool = False
    # The log's tail, and the worker's own words if it refused to load.
    text: str = ""
    native_stack: str = ""
    # Set when the watchdog ended the worker.
    stuck: Inspection | None = None
    timeout_s: float = 0
    files_changed: bool = False
    # The config file, or words for one that does not exist yet.
    config: str = "the model's config"


@dataclass(frozen=True)
class Diagnosis:
    key: str
    cause: str
    remedy: str


@dataclass(frozen=True)
class Row:
    """`fits` may return the line that shows it, for `{found}`."""

    key: str
    fits: Callable[[Evidence], object]
    cause: str
    remedy: str


def _logged(pattern: str) -> Callable[[Evidence], str | None]:
    def find(evidence: Evidence) -> str | None:
        # A process that was killed from outside did not die of what it last wrote.
        if evidence.exit.signal not in (None, "SIGABRT", "SIGSEGV"):
            return None
        lines = evidence.text.splitlines()[-RECENT_LINES:]
        return next((line.strip()[:300] for line in lines if re.search(pattern, line, re.IGNORECASE)), None)

    return find


def _signal(*names: str) -> Callable[[Evidence], bool]:
    return lambda evidence: evidence.exit.signal in names


def _external_ending(evidence: Evidence) -> str | None:
    """The external backend's worker logs how its program ended, and then ends in the same way."""
    endings = re.findall(_EXTERNAL_ENDING, evidence.text, re.MULTILINE)
    return endings[-1][:300] if endings else None


def _in_ptx_compiler(evidence: Evidence) -> bool:
    if not (evidence.stuck and evidence.loading) or evidence.stuck.suspended:
        return False
    # The driver maps its compiler only when it has to compile.
    shown = evidence.native_stack or " ".join(evidence.stuck.libraries)
    return "ptxjitcompiler" in shown or "libnvidia-nvvm" in shown


_REPORT = "If it happens again, report it with the output of `llamayard crashes --json`"
_PULL_AGAIN = "Fetch the weights again with `llamayard pull`"

# fmt: off
TABLE: Final = (
    Row("node_lost", lambda e: e.exit.node_lost,
        "the cluster lost the node that it ran on",
        "Send the request again, and it goes to another node; `ray status` shows which are left"),
    Row("ptx_compile", _in_ptx_compiler,
        "for {timeout} it was inside the GPU driver's PTX compiler, as this build has no code for this GPU",
        "Rebuild on this machine with `make install BUILD_TYPE=cublas`; or raise LOAD_TIMEOUT and set "
        "CUDA_CACHE_MAXSIZE=4294967296, so that the driver compiles once and keeps the result"),
    Row("suspended", lambda e: e.stuck and e.stuck.suspended,
        "it made no progress for {timeout}, as something had suspended it with a signal such as SIGSTOP",
        "Find what sent the signal; the next request starts a new worker"),
    Row("load_stalled", lambda e: e.stuck and e.loading,
        "it made no progress for {timeout}",
        "Check the weights' disk and the GPU driver; if the load is only slow, raise LOAD_TIMEOUT"),
    Row("stalled", lambda e: e.stuck,
        "it finished no step in {timeout}",
        "The report's stack shows where it stood; if steps are only slow, raise STALL_TIMEOUT"),
    Row("oom_kill", lambda e: e.exit.oom_killed,
        "the system ran out of memory, and the kernel killed it",
        "Lower context_size or kv_pool in {config}, use smaller weights, or raise the memory limit"),
    Row("external_backend", _external_ending,
        "the {found}",
        "Read the report's log, or that backend's own; if it runs at an address, start it again"),
    Row("gpu_out_of_memory",
        _logged(r"(cuda|hip|rocm|metal).*out of memory|ErrorOutOfDeviceMemory|CUBLAS_STATUS_ALLOC_FAILED"),
        "the GPU ran out of memory ({found})",
        "Lower gpu_layers, context_size or kv_pool in {config}, or free the GPU of other programs"),
    Row("missing_library",
        _logged(r"cannot open shared object|Library not loaded|load shared library|No module named"
                r"|Shared library with base name|undefined symbol"),
        "a library is missing ({found})",
        "Install it, or rebuild on this machine with `make install`; `llamayard doctor` checks the build"),
    Row("unknown_architecture", _logged(r"unknown (model )?architecture"),
        "this build of llama.cpp does not know the model's architecture ({found})",
        "Upgrade llamayard, or use a model of another family"),
    Row("damaged_weights",
        _logged(r"not within the file bounds|invalid magic|failed to read (magic|tensor|key-value|header)"),
        "the weights are cut off or are not a GGUF file ({found})", _PULL_AGAIN),
    Row("out_of_memory", _logged(r"std::bad_alloc|MemoryError|failed to allocate|insufficient memory"),
        "it could not allocate memory ({found})",
        "Lower context_size or kv_pool in {config}, use smaller weights, or raise the memory limit"),
    Row("ggml_assert", _logged(r"GGML_ASSERT|GGML_ABORT|\.(c|cpp|cu):\d+: (fatal error|CUDA error)"),
        "a check inside llama.cpp failed ({found})",
        "Try the model with only its weights set in {config}, as a setting may not suit it. " + _REPORT),
    Row("sigill", _signal("SIGILL"),
        "the build uses an instruction set, such as AVX2 or AVX-512, that this CPU lacks",
        "Build again on this machine with `make install`, or use the portable container image; "
        "`llamayard doctor` compares the build with the CPU"),
    Row("sigbus", lambda e: e.exit.signal == "SIGBUS" and e.files_changed,
        "its weights changed on disk while they were memory-mapped (mmap)",
        "Replace weights by renaming a new file over them, never by writing in place; or set `mmap: false`"),
    Row("sigbus", _signal("SIGBUS"),
        "memory-mapped (mmap) data could not be read, as when weights change or their disk goes away",
        "Check the weights and their disk, or set `mmap: false` in {config}"),
    Row("sigsegv", _signal("SIGSEGV"),
        "native code made an invalid memory access (a segmentation fault)",
        "Send the request again, and check the weights with `llamayard doctor`. " + _REPORT),
    Row("killed", _signal("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"),
        "another process or a user killed it; the kernel counted no kill for lack of memory",
        "Find what sent the signal; the next request starts a new worker"),
)
# fmt: on

UNKNOWN: Final = Diagnosis("unknown", "the cause is unknown", f"Read the report's log. {_REPORT}")


def diagnose(evidence: Evidence) -> Diagnosis:
    for row in TABLE:
        if found := row.fits(evidence):
            facts = {"found": found, "config": evidence.config, "timeout": f"{evidence.timeout_s:g} s"}
            return Diagnosis(row.key, row.cause.format_map(facts), row.remedy.format_map(facts))
    return UNKNOWN


def what_happened(evidence: Evidence) -> str:
    """The plain fact that stands before any diagnosis."""
    if evidence.exit.node_lost:
        fact = "vanished"
    elif evidence.stuck:
        fact = "stalled and was killed"
    elif evidence.exit.signal:
        fact = f"died of {evidence.exit.signal}"
    elif evidence.exit.code is not None:
        fact = f"exited with code {evidence.exit.code}"
    else:
        fact = "failed"
    return fact + (" while loading" if evidence.loading else "")
