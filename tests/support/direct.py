"""The llama backend in the test's own process, for tests that need many loads of tiny models."""

import json
import threading
from dataclasses import dataclass

import pytest

from backends.call import Call
from backends.errors import WorkerError
from backends.llama.backend import LlamaBackend
from backends.protocol import worker_pb2 as pb

NO_SHORTCUTS = {"prefix_cache": False, "speculation": False, "jump_forward": False}


@dataclass
class Result:
    deltas: list
    finished: pb.Finished

    def text_of(self, choice):
        return "".join(delta.text for delta in self.deltas if delta.choice == choice)

    def logprobs_of(self, choice):
        return [entry for delta in self.deltas if delta.choice == choice for entry in delta.logprobs]

    @property
    def text(self):
        return self.text_of(0)

    @property
    def logprobs(self):
        return self.logprobs_of(0)

    @property
    def finish_reason(self):
        return self.deltas[-1].finish_reason

    @property
    def cached(self):
        return self.finished.cached_tokens

    def assert_same_as(self, other, tolerance=0.05):
        assert self.text == other.text
        ours, theirs = ([entry.logprob for entry in result.logprobs] for result in (self, other))
        assert ours == pytest.approx(theirs, abs=tolerance)


class Pending:
    def __init__(self, request):
        self._news = threading.Event()
        self.call = Call(request, self._news.set)

    def result(self):
        deltas = []
        while True:
            assert self._news.wait(120), "the backend went silent"
            self._news.clear()
            for event in self.call.take():
                if event.HasField("error"):
                    error = event.error
                    raise WorkerError(error.code, error.cause, error.remedy, error.param)
                if event.HasField("finished"):
                    return Result(deltas, event.finished)
                if event.HasField("delta"):
                    deltas.append(event.delta)


class Direct:
    """`llama` sets fields of LlamaSpec."""

    def __init__(self, weights, parallel=4, options=None, jinja=None, **llama):
        self.spec = spec = pb.ModelSpec(
            name="tiny",
            weights=str(weights),
            threads=1,
            parallel=parallel,
            options=options,
            llama={"context_size": 512, "kv_pool": 2048} | llama,
            prompt={"jinja": {"source": jinja}} if jinja else {"use_tokenizer_template": True},
        )
        self.backend = LlamaBackend()
        self.phases = []
        self.loaded = self.backend.load(spec, lambda phase, _: self.phases.append(phase))

    def start(self, prompt, *, scope="", n=1, logprobs=None, echo=False, schema=None, lora=(), **sampling):
        """`prompt` is a text or a list of tokens. Sampling is greedy unless it says otherwise."""
        job = pb.Generate(
            completion={"prompt": {"text" if isinstance(prompt, str) else "tokens": prompt}, "echo": echo},
            sampling={"temperature": 0, "max_tokens": 8} | sampling,
            n=n,
            lora=lora,
            top_logprobs=logprobs,
            return_tokens=True,
            constraint=schema and {"json_schema": json.dumps(schema), "param": "response_format"},
        )
        pending = Pending(pb.Request(cache_scope=scope, generate=job))
        self.backend.submit(pending.call)
        return pending

    def ask(self, prompt, **settings):
        return self.start(prompt, **settings).result()

    def together(self, prompts, **settings):
        return [pending.result() for pending in [self.start(prompt, **settings) for prompt in prompts]]

    def counter(self, name):
        return self.backend.status().counters[name]

    def close(self):
        self.backend.close()
