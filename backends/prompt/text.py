"""Prompts and replies as plain text, for backends that tokenize for themselves."""

from functools import lru_cache

from backends.prompt.escape import plain_prompt
from backends.prompt.planner import Planner
from backends.prompt.reply.reader import ByteReader
from backends.protocol import worker_pb2 as pb


@lru_cache(maxsize=4)
def _planner(serialized_spec: bytes) -> Planner:
    return Planner(pb.ModelSpec.FromString(serialized_spec), None)


def render_text(spec: pb.ModelSpec, job: pb.Generate) -> str:
    """The prompt, with `<__media__>` for each picture. With no vocabulary, no token is guarded."""
    planner = _planner(spec.SerializeToString(deterministic=True))
    text = planner.chat(job, []).text if job.HasField("chat") else planner.completion_text(job.completion)
    return plain_prompt(text)


class TextReader(ByteReader):
    """Reads the reply to `render_text`'s prompt. `ignored` lists what the request cannot have.

    No grammar holds that reply, so a caller must refuse or report `job.constraint` and forced calls itself.
    """

    def __init__(self, spec: pb.ModelSpec, job: pb.Generate) -> None:
        planner = _planner(spec.SerializeToString(deterministic=True))
        self.ignored: list[str] = []
        is_chat = job.HasField("chat")
        plan = planner.chat(job, self.ignored).plan if is_chat else planner.completion(job, self.ignored)
        if plan.thinking and plan.reasoning_budget is not None:
            # Only an engine that chooses each token can close a thought.
            self.ignored.append("reasoning_budget")
        super().__init__(plan)
