"""A backend that plays a script, to make races and odd token bytes repeatable.

The script is a JSON object:
  tokens        the reply's pieces, each a string or a list of byte values
  reasoning     a thought to send before them
  repeat        how many times to play them
  delay_s       the pause before each piece
  echo          reply with the request as JSON, in place of `tokens`
  exit_after    leave the process after this many pieces
  signal        the signal to leave by, such as "SIGILL"; without it, exit code 1
  exit_on       leave the process when a request holds this text
  load_delay_s  how long the load takes
  exit_at_load  leave during the load
"""

import json
import os
import signal
import threading
import time

from google.protobuf.json_format import MessageToJson

from backends.base import Backend
from backends.prompt import TextReader
from backends.protocol import worker_pb2 as pb

PROMPT_TOKENS = 5


class ScriptedBackend(Backend):
    steps = 0

    def load(self, spec, progress):
        self.spec = spec
        self.script = json.loads(spec.options.get("script", "{}"))
        progress("weights", 0.5)
        time.sleep(self.script.get("load_delay_s", 0))
        if self.script.get("exit_at_load"):
            self.leave()
        placement = pb.Placement(devices=[pb.Device(name="CPU")], reason="a script needs no device")
        return pb.Loaded(abilities=["chat", "completion"], parallel=spec.parallel, placement=placement)

    def status(self):
        return pb.Status(steps=self.steps)

    def submit(self, call):
        threading.Thread(target=self.serve, args=(call,), daemon=True).start()

    def serve(self, call):
        try:
            self.play(call)
        except Exception as error:
            call.fail(error)

    def pieces(self, request):
        if self.script.get("echo"):
            return [MessageToJson(request, preserving_proto_field_name=True).encode()]
        tokens = self.script.get("tokens", ["Hello", " there"]) * self.script.get("repeat", 1)
        return [token.encode() if isinstance(token, str) else bytes(token) for token in tokens]

    def play(self, call):
        job = call.request.generate
        pieces = self.pieces(call.request)
        limit = job.sampling.max_tokens if job.sampling.HasField("max_tokens") else len(pieces)
        readers = [TextReader(self.spec, job) for _ in range(job.n or 1)]
        call.send(pb.Event(accepted=pb.Accepted(prompt_tokens=PROMPT_TOKENS)))
        if (text := self.script.get("exit_on")) and text in str(job):
            self.leave()
        call.phase = "decode"
        started = time.monotonic()
        if thought := self.script.get("reasoning"):
            send(call, 0, [pb.Delta(reasoning=thought)])
        for choice, reader in enumerate(readers):
            for piece in pieces[:limit]:
                time.sleep(self.script.get("delay_s", 0))
                call.wait_for_reader()
                if call.cancelled:
                    return
                if call.completion_tokens == self.script.get("exit_after"):
                    self.leave()
                self.steps += 1
                call.completion_tokens += 1
                send(call, choice, reader.feed_bytes(piece))
                if reader.stopped:
                    break
            send(call, choice, reader.finish(cut_short=limit < len(pieces) and not reader.stopped))
        finished = pb.Finished(prompt_tokens=PROMPT_TOKENS, completion_tokens=call.completion_tokens)
        finished.decode_ms = (time.monotonic() - started) * 1000
        call.send(pb.Event(finished=finished))

    def leave(self):
        # Lets what was sent reach the gateway first.
        time.sleep(0.2)
        if name := self.script.get("signal"):
            signal.raise_signal(signal.Signals[name])
        os._exit(1)


def send(call, choice, deltas):
    for delta in deltas:
        delta.choice = choice
        call.send(pb.Event(delta=delta))
