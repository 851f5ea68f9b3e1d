"""Requests, vocabularies and replies for the tests of the prompt code."""

import json
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace

from backends.llama.native import library
from backends.llama.native.library import lib
from backends.llama.native.vocabulary import LlamaVocabulary
from backends.prompt import Prompter, TextReader
from backends.protocol import worker_pb2 as pb
from tests.support import llama_source, needs


@cache
def vocabulary(name):
    """llama.cpp's own tokenizer, on one of the vocabularies in its source."""
    library.start()
    params = lib.llama_model_default_params()
    params.vocab_only = True
    with library.captured_log(muted=True):
        pointer = lib.llama_model_load_from_file(bytes(llama_source.vocabulary_file(name)), params)
    return LlamaVocabulary(SimpleNamespace(pointer=pointer))


@needs.by_argument
def spec(jinja="", go=None, function=None, **prompt):
    """`jinja` is a template's source, or the name of one in llama.cpp's source."""
    source = jinja if "{" in jinja or not jinja else llama_source.chat_template(jinja)
    return pb.ModelSpec(
        name="model",
        config_path="model.yaml",
        prompt=pb.PromptSpec(
            jinja=pb.Template(source=source, file="model.jinja"),
            templates={key: pb.Template(source=text, file=f"{key}.tmpl") for key, text in (go or {}).items()},
            function_json=json.dumps(function or {}),
            **prompt,
        ),
    )


def prompter(vocabulary_name, jinja="", **options):
    return Prompter(spec(jinja, **options), vocabulary(vocabulary_name))


def message(role, text="", calls=(), **fields):
    tool_calls = [
        pb.ToolCall(
            id=f"call0000{index}", name=name, arguments_json=json.dumps(arguments, ensure_ascii=False)
        )
        for index, (name, arguments) in enumerate(calls)
    ]
    return pb.Message(role=role, parts=[pb.Part(text=text)] if text else [], tool_calls=tool_calls, **fields)


def tool(name, parameters, strict=False):
    return pb.Tool(
        name=name, description=f"Does {name}", parameters_json=json.dumps(parameters), strict=strict
    )


def chat(*messages, schema=None, gbnf=None, sampling=None, stream=False, **fields):
    """A bare string is a user's message."""
    messages = [message("user", each) if isinstance(each, str) else each for each in messages or ["Hi"]]
    job = pb.Generate(chat=pb.Chat(messages=messages, **fields), sampling=sampling, stream=stream)
    if schema is not None:
        job.constraint.json_schema = json.dumps(schema)
    if gbnf is not None:
        job.constraint.gbnf = gbnf
    return job


def completion(text="", tokens=(), sampling=None, stream=False, **fields):
    prompt = pb.Input(text=text, tokens=tokens)
    return pb.Generate(completion=pb.Completion(prompt=prompt, **fields), sampling=sampling, stream=stream)


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    # Each call's name and parsed arguments.
    calls: list = field(default_factory=list)
    finish: str = "stop"


def collect(deltas):
    reply, calls = Reply(), []
    for delta in deltas:
        reply.text += delta.text
        reply.reasoning += delta.reasoning
        reply.finish = delta.finish_reason
        for call in delta.tool_calls:
            assert bool(call.id) == bool(call.name) == (call.index == len(calls))
            if call.id:
                calls.append([call.name, ""])
            calls[call.index][1] += call.arguments
    reply.calls = [(name, text if reply.finish == "length" else json.loads(text)) for name, text in calls]
    return reply


def read_pieces(reader, pieces, cut_short=False):
    """Each piece is bytes or a token."""
    deltas = []
    for piece in pieces:
        if not reader.stopped:
            deltas += reader.feed(piece) if isinstance(piece, int) else reader.feed_bytes(piece)
    return collect([*deltas, *reader.finish(cut_short=cut_short)])


def read(model, job, text, cut_short=False):
    """The reply that `text` makes, which must be the same whole and a byte at a time."""
    data = text.encode()
    whole = read_pieces(TextReader(model, job), [data], cut_short)
    assert read_pieces(TextReader(model, job), [bytes([byte]) for byte in data], cut_short) == whole
    return whole
