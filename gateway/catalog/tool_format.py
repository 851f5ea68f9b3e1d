"""Tells `llamayard check` whether a model will call tools in its own format.

That takes rendering its template, so the server never calls this. The command does it with the worker's own
code, which is pure Python and renders in a sandbox with a budget of time and size.
"""

from backends.errors import WorkerError
from backends.protocol import worker_pb2 as pb
from gateway.catalog.weights.gguf import GgufFacts

_TEMPLATE_KEYS = ("tokenizer.chat_template.tool_use", "tokenizer.chat_template")


def tool_format_warnings(where: str, spec: pb.ModelSpec, facts: GgufFacts | None) -> list[str]:
    from backends.prompt.chat.renderer import Templates
    from backends.prompt.chat.turns import Conversation, Turn
    from backends.prompt.function_keys import read_function_keys

    metadata = facts.metadata if facts else {}
    source = spec.prompt.jinja.source or next((str(metadata[k]) for k in _TEMPLATE_KEYS if k in metadata), "")
    if "{" not in source:
        return []
    spec = pb.ModelSpec(prompt=spec.prompt)
    spec.prompt.jinja.source = source
    spec.prompt.jinja.file = spec.prompt.jinja.file or "the weights"
    try:
        templates = Templates(spec, None, read_function_keys(spec.prompt.function_json))
        if templates.tool_format() == "native":
            return []
        # A template that fails on every chat shows no format either, and that is the thing to report.
        templates.renderer(has_tools=False).render(Conversation([Turn("user", ("Hi",))]))
    except WorkerError as error:
        return [f"{where}: {error}"]
    return [
        f"{where}: the chat template has no tool-call format, so tools get a generic one, which models "
        "follow less well. For tools, use a model or a template that was made for them"
    ]
