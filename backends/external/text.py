"""Chats, completions and tokenizing on an external backend."""

import secrets
from collections.abc import Generator, Iterable
from contextlib import closing

import grpc

from backends.errors import WorkerError
from backends.external.link import is_unimplemented
from backends.external.options import INT32_LIMIT, predict_options
from backends.external.proxy_call import ProxyCall
from backends.prompt import TextReader, render_text
from backends.prompt.planner import merged_sampling
from backends.prompt.reply.scanner import is_whole_json
from backends.protocol import localai_pb2 as wire
from backends.protocol import worker_pb2 as pb

# A server that overruns its limit is cut off. Only bytes can be counted here; tokens average far fewer.
MAX_TOKEN_BYTES = 32
DEFAULT_MAX_TOKENS = 32_768


def generate(proxy_call: ProxyCall) -> pb.Finished:
    job, spec = proxy_call.call.request.generate, proxy_call.spec
    _check(job)
    proxy_call.ignored += _not_carried(job)
    sampling = merged_sampling(spec.sampling, job.sampling)
    request = predict_options(spec, job, sampling)
    request.prompt = render_text(spec, job)
    request.request_id, request.identity = proxy_call.call.request.id, proxy_call.link.identity
    finished = pb.Finished()
    echo = job.completion.echo if job.completion.HasField("echo") else spec.prompt.echo
    for index in range(job.n or 1):
        choice = _Choice(proxy_call, index)
        if echo and job.HasField("completion"):
            choice.send([pb.Delta(text=job.completion.prompt.text)])
        if sampling.HasField("max_tokens") and not sampling.max_tokens:
            choice.send([pb.Delta(finish_reason="length")])
            continue
        choice.play(request)
        choice.add_to(finished)
        request.seed = (request.seed + 1) % INT32_LIMIT
        if job.chat.tool_choice == pb.TOOL_CHOICE_REQUIRED and not choice.calls:
            finished.ignored[:] = ["tool_choice"]
    return finished


def tokenize(proxy_call: ProxyCall) -> pb.Finished:
    job = proxy_call.call.request.tokenize
    if job.HasField("detokenize"):
        raise _unsupported("turn tokens back into text", "tokens")
    text = render_text(proxy_call.spec, pb.Generate(chat=job.chat)) if job.HasField("chat") else job.text
    if job.render:
        return pb.Finished(text=text)
    if job.add_special:
        proxy_call.ignored.append("add_special")
    request = wire.PredictOptions(prompt=text, identity=proxy_call.link.identity)
    tokens = proxy_call.ask(proxy_call.link.stub.TokenizeString, request).tokens
    return pb.Finished(tokens=tokens, prompt_tokens=len(tokens))


class _Choice:
    def __init__(self, proxy_call: ProxyCall, index: int) -> None:
        self._proxy_call, self._index = proxy_call, index
        self._reader = TextReader(proxy_call.spec, proxy_call.call.request.generate)
        proxy_call.ignored += self._reader.ignored
        proxy_call.tool_format = self._reader.tool_format
        self._is_parsed_by_server = False
        self._totals = wire.Reply()
        self.calls: set[int] = set()
        # The pieces of the last call that the server parsed.
        self._arguments: list[str] = []

    def play(self, request: wire.PredictOptions) -> None:
        limit = request.max_tokens or self._proxy_call.spec.llama.context_size or DEFAULT_MAX_TOKENS
        pieces = size_bytes = 0
        with closing(self._replies(request)) as replies:
            for reply in replies:
                self._take(reply)
                pieces += bool(reply.message or reply.chat_deltas)
                size_bytes += len(reply.message) or reply.ByteSize()
                if self._reader.stopped or size_bytes > limit * MAX_TOKEN_BYTES:
                    break
        # The wire has no finish reason. From a server that counts nothing, pieces stand in for tokens.
        reached = self._totals.tokens >= limit if self._totals.tokens else pieces == limit
        cut_short = (reached or size_bytes > limit * MAX_TOKEN_BYTES) and not self._reader.stopped
        if self._is_parsed_by_server:
            # The server applies stop strings itself, perhaps in the middle of a call.
            cut_short |= bool(self._arguments) and not is_whole_json("".join(self._arguments))
            self.send(
                [pb.Delta(finish_reason="length" if cut_short else "tool_calls" if self.calls else "stop")]
            )
        else:
            self.send(self._reader.finish(cut_short=cut_short))

    def send(self, deltas: Iterable[pb.Delta]) -> None:
        for delta in deltas:
            delta.choice = self._index
            self.calls.update(call.index for call in delta.tool_calls)
            self._proxy_call.send(pb.Event(delta=delta))

    def add_to(self, finished: pb.Finished) -> None:
        finished.prompt_tokens = max(self._totals.prompt_tokens, 0)
        finished.completion_tokens += max(self._totals.tokens, 0)
        finished.prefill_ms += self._totals.prefill_ms
        finished.decode_ms += self._totals.decode_ms

    def _replies(self, request: wire.PredictOptions) -> Generator[wire.Reply, None, None]:
        """By the method that LocalAI would call, or by the other if the server lacks that one."""
        proxy_call, stub = self._proxy_call, self._proxy_call.link.stub

        def by_method(streamed: bool) -> Iterable[wire.Reply]:
            return (
                proxy_call.listen(stub.PredictStream, request)
                if streamed
                else [proxy_call.ask(stub.Predict, request)]
            )

        streamed = proxy_call.call.request.generate.stream
        try:
            yield from by_method(streamed)
        except grpc.RpcError as error:
            if not is_unimplemented(error):
                raise
            yield from by_method(not streamed)

    def _take(self, reply: wire.Reply) -> None:
        for total in ("tokens", "prompt_tokens", "prefill_ms", "decode_ms"):
            setattr(self._totals, total, getattr(reply, total) or getattr(self._totals, total))
        self._proxy_call.call.completion_tokens = max(self._totals.tokens, 0)
        self._is_parsed_by_server |= bool(reply.chat_deltas)
        if self._is_parsed_by_server:
            self.send(map(self._translate, reply.chat_deltas))
        else:
            self.send(self._reader.feed_bytes(reply.message))

    def _translate(self, parsed: wire.ChatDelta) -> pb.Delta:
        delta = pb.Delta(text=parsed.text, reasoning=parsed.reasoning)
        for call in parsed.tool_calls:
            piece = delta.tool_calls.add(index=max(call.index, 0), arguments=call.arguments)
            if piece.index not in self.calls:
                self.calls.add(piece.index)
                piece.id, piece.name = call.id or f"call_{secrets.token_hex(12)}", call.name
                self._arguments = []
            self._arguments += filter(None, [call.arguments])
        return delta


def _check(job: pb.Generate) -> None:
    """Refuse what would make the answer wrong if it were dropped."""
    if job.constraint.HasField("json_schema"):
        raise _unsupported("be held to a JSON schema; it takes a GBNF `grammar`", job.constraint.param)
    if job.completion.prompt.tokens or job.completion.pieces:
        raise _unsupported("take a prompt of token ids", "prompt")
    if job.lora:
        raise _unsupported("change its adapters for one request", "lora")
    if job.completion.suffix or job.completion.HasField("repository"):
        raise _unsupported("fill in the middle", "suffix")


def _not_carried(job: pb.Generate) -> list[str]:
    asked = {
        "logprobs": job.HasField("top_logprobs"),
        "truncate": job.trim,
        "logit_bias": job.sampling.text_bias,
        "samplers": job.sampling.infill or job.sampling.samplers,
        "dry_multiplier": job.sampling.dry_multiplier,
        "xtc_probability": job.sampling.xtc_probability,
        "return_tokens": job.delta_tokens and not job.stream,
        "context": job.chat.context,
        "chat_template_kwargs": job.chat.template_kwargs_json,
        "parallel_tool_calls": job.chat.HasField("parallel_tool_calls") and not job.chat.parallel_tool_calls,
    }
    return [field for field, value in asked.items() if value]


def _unsupported(what: str, param: str) -> WorkerError:
    cause = f"An external backend cannot {what}"
    return WorkerError("unsupported_operation", cause, f"Leave out {param}, or use another model", param)
