"""A backend that costs next to nothing: at each beat, every request gets its next number."""

import threading
import time

from backends.base import Backend, Progress
from backends.call import Call
from backends.protocol import worker_pb2 as pb


class MockBackend(Backend):
    def load(self, spec: pb.ModelSpec, progress: Progress) -> pb.Loaded:
        self._calls: set[Call] = set()
        self._beats = 0
        threading.Thread(target=self._keep_time, args=(1 / float(spec.options["rate"]),), daemon=True).start()
        return pb.Loaded(abilities=["chat"], parallel=spec.parallel)

    def submit(self, call: Call) -> None:
        call.send(pb.Event(accepted=pb.Accepted(prompt_tokens=1)))
        self._calls.add(call)

    def status(self) -> pb.Status:
        return pb.Status(steps=self._beats, busy=bool(self._calls))

    def _keep_time(self, beat_s: float) -> None:
        due_at = time.monotonic()
        while True:
            due_at += beat_s
            time.sleep(max(0, due_at - time.monotonic()))
            self._beats += 1
            for call in self._calls.copy():
                if call.cancelled or call.ended:
                    self._calls.remove(call)
                elif not call.congested:
                    _advance(call)


def _advance(call: Call) -> None:
    call.send(pb.Event(delta=pb.Delta(text=f"{call.completion_tokens} ")))
    call.completion_tokens += 1
    if call.completion_tokens >= call.request.generate.sampling.max_tokens:
        call.send(pb.Event(delta=pb.Delta(finish_reason="length")))
        call.send(pb.Event(finished=pb.Finished(prompt_tokens=1, completion_tokens=call.completion_tokens)))
