"""Builds a failed worker's crash report and its clients' error. It also diagnoses other child processes."""

import dataclasses
from datetime import UTC, datetime
from typing import Any, NamedTuple

from google.protobuf.json_format import MessageToDict

from backends.protocol import worker_pb2 as pb
from gateway import machine
from gateway.environment import is_secret
from gateway.errors import YardError
from gateway.fleet.crashes import redact, reports
from gateway.fleet.crashes.diagnosis import (
    LOAD_REFUSED,
    UNKNOWN,
    Diagnosis,
    Evidence,
    NativeFault,
    diagnose,
    native_fault,
    signal_sender,
    what_happened,
)
from gateway.fleet.launch import output
from gateway.fleet.launch.launcher import Exit, Inspection
from gateway.fleet.snapshot import WorkerSnapshot


class Outcome(NamedTuple):
    report: reports.Report
    error: YardError
    fault: NativeFault | None


def examine(
    worker: WorkerSnapshot,
    exit: Exit,
    stuck: Inspection | None,
    timeout_s: float,
    load_error: YardError | None,
) -> Outcome:
    """With `stuck` or `load_error` the gateway killed the worker, so only the log of `exit` is evidence."""
    sections = output.split(exit.log)
    log_tail = redact.withhold(sections.log_tail, worker.at_failure.texts)
    ending = Exit() if stuck or load_error else exit
    evidence = Evidence(
        exit=ending,
        loading=not worker.has_loaded,
        text=f"{log_tail}\n{load_error.cause if load_error else ''}",
        native_stack=sections.native_stack,
        fault=native_fault(ending.signal, sections.origin),
        sender=signal_sender(sections.origin),
        stuck=stuck,
        timeout_s=timeout_s,
        files_changed=worker.files_changed(),
        config=worker.spec.config_path or f"a config named {worker.model.name}.yaml",
        process=worker.spec.backend,
    )
    diagnosis = diagnose(evidence)
    if load_error and (diagnosis.key == UNKNOWN or load_error.code != "internal_error"):
        # The backend expected this failure, so its own message is the more exact.
        diagnosis = Diagnosis(
            LOAD_REFUSED if diagnosis.key == UNKNOWN else diagnosis.key, *_cause_and_remedy(load_error)
        )
        cause = f"Model {worker.model.name!r} could not be loaded: {diagnosis.cause}"
    else:
        cause = f"The worker of {worker.model.name!r} {what_happened(evidence)}: {diagnosis.cause}"
    report = {
        "version": reports.VERSION,
        "id": reports.new_report_id(),
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        **_worker_fields(worker),
        "signal": evidence.exit.signal or ("SIGKILL" if stuck else None),
        "exit_code": evidence.exit.code,
        "diagnosis": diagnosis.key,
        "cause": cause,
        "remedy": diagnosis.remedy,
        "log_tail": log_tail,
        "stack": sections.python_stack,
        "native_stack": sections.native_stack,
        "fault": evidence.fault and dataclasses.asdict(evidence.fault),
    }
    code = _error_code(evidence, load_error)
    error = YardError(code, cause, f"{diagnosis.remedy}. Crash report: {report['id']}")
    return Outcome(report, error, evidence.fault)


def examine_child(
    process: str, status: int, log: str, oom_kills_before: int | None
) -> tuple[Diagnosis, NativeFault | None]:
    """Diagnose a child that is not a worker. The cause begins with a verb, such as "died of"."""
    name = output.ending_signal(status, log)
    oom_killed = name == "SIGKILL" and (machine.oom_kills() or 0) > (oom_kills_before or 0)
    sections = output.split(log)
    evidence = Evidence(
        Exit(name, None if name else status, oom_killed=oom_killed),
        text=sections.log_tail,
        fault=native_fault(name, sections.origin),
        sender=signal_sender(sections.origin),
        process=process,
    )
    diagnosis = diagnose(evidence)
    if diagnosis.key == UNKNOWN:
        last_line = sections.log_tail.rpartition("\n")[2][:300] or "it logged nothing"
        cause = f"{what_happened(evidence)} ({last_line})"
    else:
        cause = f"{what_happened(evidence)}: {diagnosis.cause}"
    return dataclasses.replace(diagnosis, cause=cause), evidence.fault


def _cause_and_remedy(error: YardError) -> tuple[str, str]:
    return error.cause.rstrip("."), error.remedy.rstrip(".")


def _error_code(evidence: Evidence, load_error: YardError | None) -> str:
    if evidence.stuck:
        return "worker_stalled"
    if load_error or (evidence.loading and not evidence.exit.signal):
        return "model_load_failed"
    return "worker_crashed"


def _worker_fields(worker: WorkerSnapshot) -> dict[str, Any]:
    return {
        "model": worker.model.name,
        "backend": worker.model.backend,
        "node": worker.node,
        "pid": worker.pid,
        "phase": worker.at_failure.phase,
        "load_phase": None if worker.has_loaded else worker.load_phase,
        "settings": _settings(worker.spec, worker.loaded),
        "requests": list(worker.at_failure.requests),
    }


def _settings(spec: pb.ModelSpec, loaded: pb.Loaded) -> dict[str, Any]:
    """The spec, overlaid with what the worker measured. Templates are left out, as they hold prompt text."""
    settings = MessageToDict(spec, preserving_proto_field_name=True)
    # `http` holds the key of an external server, and a command that may hold another.
    for name in ("prompt", "sampling", "http"):
        settings.pop(name, None)
    settings["options"] = {
        key: "(hidden)" if is_secret(key, text) else text for key, text in spec.options.items()
    }
    engine = settings.pop("llama", {})
    return settings | engine | MessageToDict(loaded, preserving_proto_field_name=True)  # type: ignore[no-any-return]
