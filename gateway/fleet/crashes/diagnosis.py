"""Finds the cause and the remedy of a failure from its evidence. The first rule that matches is used."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import dropwhile
from typing import Final

from backends.markers import COMPUTE_FAILED, CPU_LACKS, FAULTING_FRAME, SIGNAL_SENDER
from gateway.fleet.launch.launcher import Exit, Inspection

# Older lines of the log are about work that the worker survived.
RECENT_LINES = 25
_EXTERNAL_ENDING = (
    r"^The (external backend .*(?:died of|exited with|broke the connection|no longer answers).*)"
)
_FRAME = re.compile(rf"^{FAULTING_FRAME}(.*?)\+(0x[0-9a-f]+) ?(.*)", re.MULTILINE)
# The libraries that code goes through to copy memory or to abort. The fault is their caller's.
_RUNTIME = re.compile(r"\blib(c|pthread|stdc\+\+|gcc_s)[.-]")


@dataclass(frozen=True)
class NativeFault:
    """An instruction of the process faulted, or its native code called abort()."""

    signal: str
    # The file's name, such as libggml-cpu.so.0; empty for code that no file holds.
    library: str
    # Empty where the library is stripped.
    function: str
    # Innermost first, each as `function (library+0xoffset)`, or as `library+0xoffset` if it has no name.
    frames: tuple[str, ...]
    # After SIGILL: the instruction sets that the library was built for, and that its CPU does not have.
    lacking: tuple[str, ...] = ()

    @property
    def place(self) -> str:
        """The innermost frame, and the nearest named caller if that frame says too little."""
        named = [frame for frame in self.frames if frame.endswith(")") and not _RUNTIME.search(frame)]
        caller = f", under {named[0]}" if named and named[0] != self.frames[0] else ""
        return self.frames[0] + caller


def native_fault(signal: str | None, origin: str) -> NativeFault | None:
    """`origin` is the part of the process's output that says where its fatal signal came from."""
    frames = _FRAME.findall(origin)
    if signal == "SIGABRT":
        frames = list(dropwhile(lambda frame: _RUNTIME.match(frame[0]) or frame[2] == "ggml_abort", frames))
    if not (signal and frames):
        return None
    return NativeFault(
        signal,
        library=frames[0][0],
        function=frames[0][2],
        frames=tuple(f"{name} ({file}+{at})" if name else f"{file}+{at}" for file, at, name in frames),
        lacking=tuple(_after(CPU_LACKS, origin).split()),
    )


def signal_sender(origin: str) -> str:
    return _after(SIGNAL_SENDER, origin)


def _after(marker: str, origin: str) -> str:
    return origin.partition(marker)[2].partition("\n")[0]


@dataclass(frozen=True)
class Evidence:
    exit: Exit
    loading: bool = False
    # The log's tail, and the worker's error message if its load failed.
    text: str = ""
    native_stack: str = ""
    # At most one of these two is set. With neither, the process did not say where its signal came from.
    fault: NativeFault | None = None
    sender: str = ""
    # Set when the watchdog ended the worker.
    stuck: Inspection | None = None
    timeout_s: float = 0
    files_changed: bool = False
    # The path of the config file, or a description if there is no file yet.
    config: str = "the model's config"
    # A worker's backend, or "doctor" or "converter". The remedy must apply to this kind of process.
    process: str = "llama"


@dataclass(frozen=True)
class Diagnosis:
    key: str
    cause: str
    remedy: str


@dataclass(frozen=True)
class Rule:
    """`matches` may return the log line that proves the cause, which then fills `{found}`."""

    key: str
    matches: Callable[[Evidence], object]
    cause: str
    remedy: str


def _logged(pattern: str) -> Callable[[Evidence], str | None]:
    def find(evidence: Evidence) -> str | None:
        # A process that was killed from outside did not die of what it last wrote.
        if evidence.sender or evidence.exit.signal not in (None, "SIGABRT", "SIGSEGV"):
            return None
        lines = evidence.text.splitlines()[-RECENT_LINES:]
        return next((line.strip()[:300] for line in lines if re.search(pattern, line, re.IGNORECASE)), None)

    return find


def _signal(*names: str) -> Callable[[Evidence], bool]:
    return lambda evidence: evidence.exit.signal in names


def _fault(name: str) -> Callable[[Evidence], bool]:
    return lambda evidence: evidence.fault is not None and evidence.fault.signal == name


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


_REPORT = "If it happens again, report it with {proof}"
_FIND_SENDER = "Find what sent the signal, and try again"
_LESS_MEMORY = "{less_memory}, or raise the memory limit"
_CHECK = "{check}. " + _REPORT
_PULL_AGAIN = "Fetch the weights again with `llamayard pull`"

# fmt: off
RULES: Final = (
    Rule("node_lost", lambda e: e.exit.node_lost,
        "the cluster lost the node that it ran on",
        "Send the request again, and it goes to another node; `ray status` shows which are left"),
    Rule("ptx_compile", _in_ptx_compiler,
        "it made no progress for {timeout} after it started the GPU driver's PTX compiler, "
        "which runs when a build has no code for the GPU",
        "Rebuild on this machine with `make install BUILD_TYPE=cublas`; or raise LOAD_TIMEOUT and set "
        "CUDA_CACHE_MAXSIZE=4294967296, so that the driver compiles once and keeps the result"),
    Rule("suspended", lambda e: e.stuck and e.stuck.suspended,
        "it made no progress for {timeout}, as something had suspended it with a signal such as SIGSTOP",
        _FIND_SENDER),
    Rule("load_stalled", lambda e: e.stuck and e.loading,
        "it made no progress for {timeout}",
        "Check the weights' disk and the GPU driver; if the load is only slow, raise LOAD_TIMEOUT"),
    Rule("stalled", lambda e: e.stuck,
        "it finished no step in {timeout}",
        "The report's stack shows where it stood; if steps are only slow, raise STALL_TIMEOUT"),
    Rule("oom_kill", lambda e: e.exit.oom_killed,
        "the system ran out of memory, and the kernel killed it", _LESS_MEMORY),
    Rule("external_backend", _external_ending,
        "the {found}",
        "Read the report's log, or that backend's own; if it runs at an address, start it again"),
    Rule("gpu_out_of_memory",
        _logged(r"(cuda|hip|rocm|metal).*out of memory|ErrorOutOfDeviceMemory|CUBLAS_STATUS_ALLOC_FAILED"
                r"|CallbackErrorOutOfMemory"),
        "the GPU ran out of memory ({found})",
        "{less_gpu_memory}, or free the GPU of other programs"),
    Rule("gpu_lost",
        _logged(r"ErrorDeviceLost|(CUDA|ROCm) error: (unspecified launch failure|uncorrectable|no \S+ device)"
                r"|Remote RPC server crashed"),
        "the GPU stopped answering ({found})",
        "Send the request again, and it uses the devices that are left; "
        "check the card with `llamayard doctor` and in the system's log"),
    Rule("missing_library",
        _logged(r"cannot open shared object|Library not loaded|load shared library|No module named"
                r"|Shared library with base name|undefined symbol"),
        "a library is missing or would not load ({found})",
        "Install it, or rebuild on this machine with `make install`; `llamayard doctor` checks the build"),
    Rule("unknown_architecture", _logged(r"unknown (model )?architecture"),
        "this build of llama.cpp does not know the model's architecture ({found})",
        "Upgrade llamayard, or use a model of another family"),
    Rule("damaged_weights",
        _logged(r"not within the file bounds|invalid magic|failed to read (magic|tensor|key-value|header)"),
        "the weights are cut off or are in another format ({found})", _PULL_AGAIN),
    Rule("out_of_memory",
        _logged(r"std::bad_alloc|MemoryError|failed to allocate|insufficient memory|cannot allocate memory"
                r"|memory allocation (of \d+ bytes )?failed|out of memory"),
        "it could not allocate memory ({found})", _LESS_MEMORY),
    Rule("compute_failed", _logged(re.escape(COMPUTE_FAILED)),
        "it could not go on, since {found}",
        "Send the request again, and a new worker takes it. The report's log has the device's own error; "
        "if memory ran out, lower parameters.batch or kv_pool"),
    Rule("ggml_assert", _logged(r"GGML_ASSERT|GGML_ABORT|\.(c|cpp|cu):\d+: (fatal error|CUDA error)"),
        "a check in native code failed ({found})",
        "{simplify}. " + _REPORT),
    Rule("killed", lambda e: e.sender.startswith("process") and e.sender,
        "another process sent it that signal ({found}), so its own code did not fault", _FIND_SENDER),
    Rule("sigill", lambda e: e.fault and ", ".join(e.fault.lacking),
        "the build uses {found}, which this CPU lacks, and it met an illegal instruction in {place}",
        "Build again on this machine with `make install`, or use the portable container image"),
    Rule("sigill", _fault("SIGILL"), "it met an illegal instruction in {place}", _CHECK),
    Rule("sigbus", lambda e: e.exit.signal == "SIGBUS" and e.files_changed and not e.sender,
        "its weights changed on disk while they were memory-mapped (mmap)",
        "Replace weights by renaming a new file over them, never by writing in place{or_no_mmap}"),
    Rule("sigbus", _fault("SIGBUS"),
        "memory could not be reached in {place}, as when a memory-mapped (mmap) file or its disk goes away",
        "Check the weights and their disk{or_no_mmap}"),
    Rule("sigsegv", _fault("SIGSEGV"),
        "native code made an invalid memory access (a segmentation fault) in {place}", _CHECK),
    Rule("sigfpe", _fault("SIGFPE"),
        "native code made an arithmetic error, such as a division by zero, in {place}", _CHECK),
    Rule("sigabrt", _fault("SIGABRT"), "native code gave up in {place}", _CHECK),
    *(Rule(name.lower(), _signal(name), "{no_location}", _CHECK)
      for name in ("SIGILL", "SIGBUS", "SIGSEGV", "SIGFPE")),
    Rule("killed", _signal("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"),
        "another process or a user killed it; the kernel reported no kill for lack of memory", _FIND_SENDER),
)
# fmt: on

UNKNOWN: Final = "unknown"
_LAST_RULE: Final = Rule(UNKNOWN, lambda _: True, "the cause is unknown", "{read}. " + _REPORT)
LOAD_REFUSED: Final = "load_refused"
DIAGNOSES: Final = frozenset((*(rule.key for rule in RULES), UNKNOWN, LOAD_REFUSED))
# Remedies for the processes that are not workers, which have no config and leave no crash report.
_WITHOUT_WORKER: Final = {
    "doctor": "Install llamayard again (`make install` in a checkout), or try the container image",
    "converter": "Check the source files, and run `llamayard doctor`",
}


def diagnose(evidence: Evidence) -> Diagnosis:
    rule, found = next((rule, found) for rule in (*RULES, _LAST_RULE) if (found := rule.matches(evidence)))
    facts = _facts(evidence) | _advice(evidence) | {"found": found}
    cause = rule.cause.format_map(facts)
    # A line of the log may have nothing to do with a fault that follows it.
    if evidence.fault and evidence.fault.signal != "SIGABRT" and "{place}" not in rule.cause:
        cause += f"; it faulted in {evidence.fault.place}"
    return Diagnosis(rule.key, cause, rule.remedy.format_map(facts))


def _facts(evidence: Evidence) -> dict[str, object]:
    return {
        "timeout": f"{evidence.timeout_s:g} s",
        "place": evidence.fault and evidence.fault.place,
        "no_location": "it raised that signal itself" if evidence.sender else "it left no record of where",
    }


def _advice(evidence: Evidence) -> dict[str, str]:
    """The parts of remedies that differ with the kind of process."""
    config = evidence.config
    advice = {
        "proof": "the output of `llamayard crashes --json`",
        "read": "Read the report's log",
        "check": "Try again, and check the model's files with `llamayard doctor`",
        "simplify": f"Try the model with only its weights set in {config}, as a setting may not suit it",
        "less_memory": "Use a smaller model or input, stop other programs",
        "less_gpu_memory": "Use a smaller model or input",
        "or_no_mmap": "",
    }
    if evidence.process == "llama":
        return advice | {
            "check": "Run `llamayard doctor`, which tests the build's kernels and the weights",
            "less_memory": f"Lower context_size or kv_pool in {config}, use smaller weights",
            "less_gpu_memory": f"Lower gpu_layers, context_size or kv_pool in {config}",
            "or_no_mmap": f", or set `mmap: false` in {config}",
        }
    if step := _WITHOUT_WORKER.get(evidence.process):
        return advice | {"proof": "this message", "read": step, "check": step, "simplify": step}
    return advice


def what_happened(evidence: Evidence) -> str:
    """The observed fact that comes before the diagnosis in a message, such as "died of SIGSEGV"."""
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
