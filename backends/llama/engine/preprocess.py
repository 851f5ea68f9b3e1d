"""Turns requests into sequences, on threads of its own, so that no template or grammar holds up a step."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

from backends.call import Call
from backends.llama.engine.adapters import requested_scales
from backends.llama.engine.core import Engine
from backends.llama.engine.job import Job
from backends.llama.engine.sequence import Sequence
from backends.llama.engine.turn_prefill import find_turn_separator
from backends.llama.engine.user_turns import find_user_turns
from backends.llama.native.vocabulary import LlamaVocabulary
from backends.llama.options import switched_on
from backends.llama.pictures import VisionEncoder, flatten
from backends.llama.sampling.sampler import Sampler
from backends.llama.tokens import pack
from backends.prompt.budget import preparing
from backends.prompt.contract import Prompt
from backends.prompt.prompter import Prompter
from backends.prompt.refusals import invalid
from backends.protocol import worker_pb2 as pb

if TYPE_CHECKING:
    from backends.llama.sampling.grammars import Grammars

THREADS = 4
# With two, one huge count does not hold up the small ones. More would take cores from the engine.
COUNTING_THREADS = 2


class Preprocessor:
    def __init__(
        self, spec: pb.ModelSpec, vocabulary: LlamaVocabulary, vision: VisionEncoder | None, context_size: int
    ):
        self.prompter = Prompter(spec, vocabulary)
        self._turn_separator = find_turn_separator(self.prompter)
        self._vocabulary = vocabulary
        self._vision = vision
        self._adapters = spec.llama.adapters
        self._picture_cost = vision.cost if vision else None
        self._context_size = context_size
        self._jump_forward = switched_on(spec.llama, "jump_forward")
        self._renderers = ThreadPoolExecutor(THREADS, "preprocess")
        # Grammars have their own threads, so that a slow one cannot hold up requests that have none.
        self._compilers = ThreadPoolExecutor(THREADS, "grammar")
        # So do token counts, or a stream of them would keep chats waiting.
        self._counters = ThreadPoolExecutor(COUNTING_THREADS, "tokenize")
        self._grammars_lock = threading.Lock()
        self._loaded_grammars: Grammars | None = None

    def generate(self, call: Call, engine: Engine) -> None:
        self._renderers.submit(self._run, call, partial(self._render, call, engine))

    def tokenize(self, call: Call) -> None:
        self._counters.submit(self._run, call, partial(self._tokenize, call))

    def _run(self, call: Call, work: Callable[[], object]) -> None:
        if not call.cancelled:
            with preparing(call, self._context_size):
                work()

    def _tokenize(self, call: Call) -> None:
        finished = self.prompter.tokenize(call.request.tokenize, self._picture_cost)
        call.send(pb.Event(accepted=pb.Accepted(prompt_tokens=finished.prompt_tokens)))
        call.send(pb.Event(finished=finished))

    def _render(self, call: Call, engine: Engine) -> None:
        prompt = self.prompter.prepare(call.request.generate, self._context_size, self._picture_cost)
        if prompt.grammar is None:
            self._accept(call, engine, prompt)
        else:
            self._compilers.submit(self._run, call, partial(self._accept, call, engine, prompt))

    def _accept(self, call: Call, engine: Engine, prompt: Prompt) -> None:
        job, vocabulary = self._job(call, prompt), self._vocabulary
        if engine.needs_checkpoints:
            job.user_turns = find_user_turns(
                call.request.generate.chat.messages, job.prompt, vocabulary.piece
            )
        count = job.unfinished
        if prompt.loosen and prompt.grammar and not self._grammars.compiles(prompt.grammar):
            prompt = prompt.loosen(self._grammars.compiles)
        lazy_grammar = self._grammars.lazy(prompt.grammar) if prompt.grammar and prompt.is_lazy else None
        constraints = (
            self._grammars.constraints(prompt.grammar, prompt.grammar_param, count)
            if prompt.grammar is not None and not prompt.is_lazy
            else [None] * count
        )
        sequences = [
            Sequence(
                job,
                index,
                vocabulary,
                Sampler(prompt.sampling, vocabulary, index, len(job.prompt)),
                prompt.reader(),
                constraint,
                self._jump_forward,
                lazy_grammar,
            )
            for index, constraint in enumerate(constraints)
        ]
        accepted = pb.Accepted(
            prompt_tokens=len(job.prompt),
            trimmed_tokens=prompt.trimmed_tokens,
            tool_format=prompt.tool_format,
            ignored=prompt.ignored,
        )
        accepted.context_size = self._context_size
        if call.request.generate.return_prompt:
            accepted.prompt = self.prompter.text(prompt)
        call.send(pb.Event(accepted=accepted))
        engine.submit(sequences)

    def _job(self, call: Call, prompt: Prompt) -> Job:
        request = call.request.generate
        tokens, layout = flatten(prompt.items, self._vision)
        if tokens[-1] < 0:
            raise invalid("The prompt ends with a picture", "Put some text after it", param="messages")
        available = self._context_size - len(tokens)
        job = Job(
            call,
            pack(tokens),
            layout,
            self._context_size,
            max_tokens=min(available, prompt.sampling.max_tokens)
            if prompt.sampling.HasField("max_tokens")
            else available,
            unfinished=request.n or 1,
            top_logprobs=request.top_logprobs if request.HasField("top_logprobs") else None,
            echo=prompt.echo,
            lora=requested_scales(request.lora, self._adapters),
        )
        # Next turns are prefilled with the config's adapters.
        if request.HasField("chat") and job.unfinished == 1 and not layout.image_chunks and job.lora is None:
            job.turn_separator = self._turn_separator
        if prompt.echo is not None and job.top_logprobs is not None:
            piece = self._vocabulary.piece(tokens[0])
            # A start token that the tokenizer added is no part of the echoed text.
            is_added = tokens[0] == self._vocabulary.roles.get("bos") and not prompt.echo.encode().startswith(
                piece
            )
            job.scores = [pb.TokenLogprob(token=tokens[0], piece=b"" if is_added else piece)]
        return job

    @property
    def _grammars(self) -> "Grammars":
        from backends.llama.sampling.grammars import Grammars

        with self._grammars_lock:
            self._loaded_grammars = self._loaded_grammars or Grammars(self._vocabulary)
            return self._loaded_grammars
