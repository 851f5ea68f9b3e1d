"""The connection to an external backend: reaching it, loading its model, and losing it."""

import re
import threading
import time
from pathlib import Path

import grpc

from backends.base import Progress
from backends.errors import WorkerError
from backends.external.options import model_options
from backends.external.program import EXIT_PATIENCE_S, EXIT_UNAVAILABLE, Program, end_worker, free_port
from backends.markers import CHANNEL_OPTIONS
from backends.media.options import config_of
from backends.protocol import localai_pb2 as wire
from backends.protocol import localai_pb2_grpc as rpc
from backends.protocol import worker_pb2 as pb

HEALTH_TIMEOUT_S = 2
HEALTH_INTERVAL_S = 0.1
# A server at an address should be listening already. A program has LOAD_TIMEOUT.
ADDRESS_PATIENCE_S = 5
_RECONNECT_QUICKLY = (("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 200))
PLACEMENT = pb.Placement(
    devices=[pb.Device(name="external")], reason="an external backend does not say where its model is"
)


def refuse_gpu_required(spec: pb.ModelSpec) -> None:
    if spec.llama.gpu_required:
        raise WorkerError(
            "model_load_failed",
            "gpu_required cannot be checked, as an external backend does not say where its model is",
            f"Remove it from {config_of(spec)}",
        )


class Link:
    def __init__(self, spec: pb.ModelSpec) -> None:
        self.spec, self.target = spec, spec.external_target
        is_program = Path(self.target).exists() or not re.fullmatch(r"unix:.+|[^/]*:\d+", self.target)
        address = f"127.0.0.1:{free_port()}" if is_program else re.sub(r"^:", "127.0.0.1:", self.target)
        self.program = (
            Program(Path(self.target), ("--addr", address), "EXTERNAL_GRPC_BACKENDS") if is_program else None
        )
        self._channel = grpc.insecure_channel(address, (*CHANNEL_OPTIONS, *_RECONNECT_QUICKLY))
        self.stub = rpc.BackendStub(self._channel)
        self._loading = threading.Lock()
        self._was_ready = self._was_cut = False
        # What `ModelOptions.model` was in the load that succeeded.
        self.identity = ""

    def open(self, progress: Progress) -> None:
        """Wait for the server, and load the model. The gateway's load watchdog bounds both waits."""
        progress("waiting for the external backend", 0)
        deadline = time.monotonic() + ADDRESS_PATIENCE_S
        while problem := self._health():
            if not self.program and time.monotonic() > deadline:
                raise WorkerError(
                    "model_load_failed",
                    f"The external backend at {self.target} does not answer: {problem}",
                    "Start it, or correct EXTERNAL_GRPC_BACKENDS",
                )
            time.sleep(HEALTH_INTERVAL_S)
        progress("loading weights", 0)
        self._load_model()
        if not self.program:
            self._channel.subscribe(self._note_state)

    def revive(self) -> None:
        """A server that was restarted while we were idle has forgotten its model."""
        with self._loading:
            if self._was_cut:
                if problem := self._health():
                    end_worker(f"at {self.target} no longer answers ({problem})", EXIT_UNAVAILABLE)
                self._load_model()
                self._was_cut = False

    def explain(self, error: grpc.RpcError) -> WorkerError:
        """Word a failed call. If the server is gone, the worker ends here, which makes the crash report."""
        code, details = error.code(), (error.details() or "")[:500]
        if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED) and self._health():
            if self.program:
                time.sleep(EXIT_PATIENCE_S)
            end_worker(f"at {self.target} broke the connection and no longer answers", EXIT_UNAVAILABLE)
        if code == grpc.StatusCode.INVALID_ARGUMENT:
            cause = f"The external backend refused the request: {details}"
            return WorkerError("invalid_request", cause, "Correct it and send it again")
        return self.failure(f"{code.name}: {details}")

    def failure(self, what: str) -> WorkerError:
        cause = f"The external backend {self.spec.backend!r} failed: {what}"
        return WorkerError("external_backend_failed", cause, "See that backend's own log")

    def _health(self) -> str:
        """Empty when the server is well."""
        try:
            answer = self.stub.Health(wire.Empty(), timeout=HEALTH_TIMEOUT_S).message
        except grpc.RpcError as error:
            return f"{error.code().name}, {error.details()}"[:300]
        return "" if answer == b"OK" else f"its Health says {answer[:80]!r}, not OK"

    def _load_model(self) -> None:
        options = model_options(self.spec)
        # Servers of 2023 expect the whole path in `model`, and later ones the bare name.
        names = [options.model, options.model_file] if Path(options.model_file).is_file() else [options.model]
        problems = []
        for name in dict.fromkeys(names):
            options.model = name
            try:
                result = self.stub.LoadModel(options)
            except grpc.RpcError as error:
                problems.append(self.explain(error).cause)
                continue
            if result.success:
                self.identity = name
                return
            problems.append(result.message[:500] or "it gave no reason")
        raise WorkerError(
            "model_load_failed",
            f"The external backend {self.spec.backend!r} did not load the model: {problems[0]}",
            f"Check parameters.model in {self.spec.config_path}, and that backend's own log",
        )

    def _note_state(self, state: grpc.ChannelConnectivity) -> None:
        is_ready = state == grpc.ChannelConnectivity.READY
        self._was_cut |= self._was_ready and not is_ready
        self._was_ready = is_ready


def is_unimplemented(error: grpc.RpcError) -> bool:
    """LocalAI's Go servers say it in words, not with the status."""
    return error.code() == grpc.StatusCode.UNIMPLEMENTED or (error.details() or "").lower() == "unimplemented"
