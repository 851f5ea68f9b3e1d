"""A backend whose replies are as large as they are asked to be, and cost next to nothing."""

import threading
from array import array
from random import Random
from typing import Final

from backends.base import Backend, Progress
from backends.call import Call
from backends.protocol import worker_pb2 as pb

VECTOR: Final = array("f", [Random(seed).random() for seed in range(4096)]).tobytes()


class BulkBackend(Backend):
    steps = 0

    def load(self, spec: pb.ModelSpec, progress: Progress) -> pb.Loaded:
        return pb.Loaded(abilities=["chat", "completion", "embeddings", "tokenize"], parallel=spec.parallel)

    def status(self) -> pb.Status:
        return pb.Status(steps=self.steps)

    def submit(self, call: Call) -> None:
        threading.Thread(target=self._serve, args=(call,), daemon=True).start()

    def _serve(self, call: Call) -> None:
        call.send(pb.Event(accepted=pb.Accepted(prompt_tokens=1)))
        for _ in call.request.embed.inputs:
            self._send(call, pb.Event(vectors=pb.Vectors(vectors=[VECTOR])))
        if call.request.HasField("generate"):
            self._generate(call, call.request.generate)
        tokens = range(len(call.request.tokenize.text) // 4)
        call.send(pb.Event(finished=pb.Finished(prompt_tokens=1, tokens=tokens)))

    def _generate(self, call: Call, job: pb.Generate) -> None:
        token = pb.TokenLogprob(token=1, piece=b" word", logprob=-0.1)
        token.alternatives.extend(
            pb.TokenLogprob(token=rank, piece=b" w%d" % rank, logprob=-rank)
            for rank in range(job.top_logprobs)
        )
        logprobs = [token] if job.HasField("top_logprobs") else []
        for choice in range(job.n or 1):
            for _ in range(job.sampling.max_tokens):
                self._send(call, pb.Event(delta=pb.Delta(choice=choice, text=" word", logprobs=logprobs)))
            call.send(pb.Event(delta=pb.Delta(choice=choice, finish_reason="length")))

    def _send(self, call: Call, event: pb.Event) -> None:
        call.wait_for_reader()
        self.steps += 1
        call.send(event)
