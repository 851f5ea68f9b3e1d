"""A backend for supervision tests. It writes dots until told to stop, and misbehaves on request.

A reply ends at its `max_tokens`, or once the file `release` exists. The script is a JSON object:
  release       that file's path
  piece_bytes   the size of each piece; a large one fills buffers fast
  delay_s       the pause before each piece
  hang_after    block in native code after this many pieces
  load          "hang", "spin", "report" (slow, with progress) or "grow" (slow, with growing memory)
  load_s        how long a slow load takes
  library       a shared library to open during the load, whose function `work` is then called
  last_words    a line to write before aborting, at the first piece
  pauses        give up the slot while the client does not read
  gossip        print each request's text, and then fail with its last word
  stubborn      start a child, and have both outlast SIGTERM
"""

import ctypes
import json
import os
import subprocess
import sys
import threading
import time

from backends.base import Backend
from backends.markers import PAUSED
from backends.protocol import worker_pb2 as pb

PROMPT_TOKENS = 7


def block_in_native_code():
    while True:
        ctypes.CDLL(None).pause()


class TroubledBackend(Backend):
    def load(self, spec, progress):
        self.script = json.loads(spec.options["script"])
        self.calls, self.steps, self.ballast = set(), 0, []
        progress("weights", 0.25)
        self.load_slowly(self.script.get("load"), progress)
        if library := self.script.get("library"):
            ctypes.CDLL(library).work()
        if self.script.get("stubborn"):
            subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"])
        return pb.Loaded(abilities=["chat"], parallel=spec.parallel)

    def load_slowly(self, manner, progress):
        if manner == "hang":
            block_in_native_code()
        while manner == "spin":
            pass
        for step in range(rounds := int(self.script.get("load_s", 0) * 10)):
            time.sleep(0.1)
            if manner == "grow":
                self.ballast.append(b"x" * 2**20)
            else:
                progress("context", step / rounds)

    def status(self):
        busy = any(not call.congested for call in list(self.calls))
        return pb.Status(steps=self.steps, busy=busy, counters={"calls": len(self.calls)})

    def close(self):
        if self.script.get("stubborn"):
            block_in_native_code()

    def submit(self, call):
        if self.script.get("gossip"):
            text = call.request.generate.chat.messages[0].parts[0].text
            print(f"Serving {text!r}\nWorking")
            raise KeyError(text.split()[-1])
        self.calls.add(call)
        threading.Thread(target=self.serve, args=(call,), daemon=True).start()

    def serve(self, call):
        call.send(pb.Event(accepted=pb.Accepted(prompt_tokens=PROMPT_TOKENS)))
        call.phase = "decode"
        while not self.is_over(call):
            if words := self.script.get("last_words"):
                print(words, file=sys.stderr)
                os.abort()
            self.steps += 1
            call.completion_tokens += 1
            call.send(pb.Event(delta=pb.Delta(text="." * self.script.get("piece_bytes", 1))))
            # Before the next look for a cancel, so that a client cannot prevent it by leaving.
            if call.completion_tokens == self.script.get("hang_after"):
                block_in_native_code()
            time.sleep(self.script.get("delay_s", 0.02))
            if self.script.get("pauses") and not call.wait_for_reader(0.5):
                call.phase = PAUSED
            call.wait_for_reader()
        self.calls.discard(call)
        call.send(pb.Event(delta=pb.Delta(finish_reason="stop")))
        counts = pb.Finished(prompt_tokens=PROMPT_TOKENS, completion_tokens=call.completion_tokens)
        call.send(pb.Event(finished=counts))

    def is_over(self, call):
        if limit := call.request.generate.sampling.max_tokens:
            return call.cancelled or call.completion_tokens == limit
        return call.cancelled or os.path.exists(self.script["release"])
