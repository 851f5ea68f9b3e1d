"""The results of /completion and /infill, and their streamed pieces."""

import json
from collections.abc import Iterable, Sequence

from backends.protocol import worker_pb2 as pb
from gateway.api.common.fields import INT32_MAX, NO_LIMIT
from gateway.api.common.generation import Generation
from gateway.api.common.timings import timings
from gateway.api.common.wire import Json, logprob_value, per_token, token_ids
from gateway.api.llama_server.request import RANDOM_SEED
from gateway.catalog import layered_sampling


def generation_settings(sampling: pb.Sampling) -> Json:
    values = {
        field.name: round(value, 6) if isinstance(value, float) else value
        for field, value in sampling.ListFields()
        if isinstance(value, int | float)
    }
    if sampling.dry_sequence_breakers:
        values["dry_sequence_breakers"] = json.loads(sampling.dry_sequence_breakers)
    has_limit = sampling.HasField("max_tokens") and sampling.max_tokens < INT32_MAX
    limit = sampling.max_tokens if has_limit else NO_LIMIT
    seed = RANDOM_SEED if values.get("seed", -1) == -1 else sampling.seed
    return values | {
        "n_predict": limit,
        "max_tokens": limit,
        "seed": seed,
        "stop": list(dict.fromkeys(sampling.stop)),
    }


def piece(delta: pb.Delta) -> Json:
    fields = {"index": delta.choice, "content": delta.text, "tokens": token_ids(delta.tokens), "stop": False}
    if delta.logprobs:
        fields["completion_probabilities"] = per_token(delta.logprobs, _with_alternatives)
    return fields


def _with_alternatives(entry: pb.TokenLogprob) -> Json:
    return _token(entry) | {"top_logprobs": [_token(other) for other in entry.alternatives]}


def _token(entry: pb.TokenLogprob) -> Json:
    text = entry.piece.decode(errors="ignore")
    return {"id": entry.token, "token": text, "bytes": list(entry.piece), "logprob": logprob_value(entry)}


def result(generation: Generation, last: pb.Delta, has_new_line: bool) -> Json:
    """`last` ends a choice. It holds whatever of the choice has not been streamed."""
    spec, reply = generation.spec, generation.replies[last.choice]
    job, accepted, finished = spec.jobs[last.choice], reply.accepted, reply.finished
    length = finished.prompt_tokens + finished.completion_tokens
    is_cut = last.finish_reason == "length"
    settings = generation_settings(layered_sampling(spec.model.sampling, job.sampling))
    return piece(last) | {
        "stop": True,
        "model": spec.model.name,
        "tokens_predicted": finished.completion_tokens,
        "tokens_evaluated": finished.prompt_tokens,
        # The last token of a reply is sampled but never computed.
        "tokens_cached": length - bool(finished.completion_tokens),
        "generation_settings": settings | {"n_ctx": accepted.context_size or None, "stream": job.stream},
        "prompt": accepted.prompt or job.completion.prompt.text,
        "has_new_line": has_new_line,
        "truncated": bool(accepted.trimmed_tokens) or (is_cut and 0 < accepted.context_size <= length),
        "stop_type": "limit" if is_cut else "word" if last.stop_string else "eos",
        "stopping_word": last.stop_string,
        "timings": timings([finished]),
        "llamayard": reply.receipt(spec.ignored),
    }


def select(whole: Json, paths: Sequence[str]) -> Json:
    """Apply `response_fields`. A path such as `timings/prompt_n` becomes a key, unless it leads nowhere."""
    return {path: value for path in paths for value in _found(whole, path)} if paths else whole


def _found(value: object, path: str) -> Iterable[object]:
    for key in path.split("/"):
        if not isinstance(value, dict) or key not in value:
            return ()
        value = value[key]
    return (value,)
