"""/v1/chat/completions."""

from collections.abc import Iterable, Iterator
from functools import partial

from starlette.responses import Response

from backends.protocol import worker_pb2 as pb
from gateway.api.common.dispatch import resolve_model
from gateway.api.common.generation import GenerationSpec, prepare
from gateway.api.common.pictures import Pictures
from gateway.api.common.wire import Json, token_logprobs
from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Router
from gateway.api.openai.chat_request import ChatRequest
from gateway.api.openai.reply import answer
from gateway.catalog import Model

router = Router()


@router.post("/v1/chat/completions", "/chat/completions", body=ChatRequest)
async def chat(context: RequestContext) -> Response:
    """Answer a conversation."""
    body = await context.parse(ChatRequest)
    model = await resolve_model(context, body.model, "chat")
    return await answer(
        context, body, await prepare(context, partial(_spec, body, model)), ChatFormatter(body)
    )


def _spec(body: ChatRequest, model: Model, pictures: Pictures) -> GenerationSpec:
    return GenerationSpec(
        model, [body.translate(pictures, set(model.spec.prompt.roles))], list(_ignored(body, model))
    )


def _ignored(body: ChatRequest, model: Model) -> Iterator[str]:
    yield from body.unknown()
    if body.store:
        yield "store"
    # Only Go templates can read it.
    if body.metadata and model.spec.prompt.use_tokenizer_template:
        yield "metadata"
    if body.max_completion_tokens and body.max_tokens not in (None, body.max_completion_tokens):
        yield "max_tokens"
    if body.functions and body.parallel_tool_calls:
        yield "parallel_tool_calls"
    if body.tool_choice and body.function_call:
        yield "function_call"


class ChatFormatter:
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest) -> None:
        self._with_logprobs = body.logprobs
        self._older_functions = bool(body.functions)

    def whole(self, choice: pb.Delta) -> Json:
        message = {"role": "assistant", "content": None if choice.tool_calls else "", "refusal": None}
        fields = self._fields(choice)
        for call in fields.get("tool_calls", ()):
            del call["index"]
        return {
            "index": choice.choice,
            "message": message | fields,
            "logprobs": self._logprobs(choice) if self._with_logprobs else None,
            "finish_reason": self._finish_reason(choice),
        }

    def opening(self, choice_count: int) -> Iterable[Json]:
        return (_chunk_choice(index, {"role": "assistant", "content": ""}) for index in range(choice_count))

    def piece(self, delta: pb.Delta) -> Json | None:
        fields = self._fields(delta)
        if delta.logprobs:
            return _chunk_choice(delta.choice, fields) | {"logprobs": self._logprobs(delta)}
        return _chunk_choice(delta.choice, fields) if fields else None

    def ping(self, index: int) -> Json | None:
        """Not a comment, since some clients, such as LangChain, time out on the gap between parsed chunks."""
        return _chunk_choice(index, {})

    def ending(self, delta: pb.Delta) -> Json:
        return _chunk_choice(delta.choice, {}) | {"finish_reason": self._finish_reason(delta)}

    def _fields(self, delta: pb.Delta) -> Json:
        fields: Json = {}
        if reasoning := delta.reasoning:
            fields["reasoning_content"] = reasoning
        if text := delta.text:
            fields["content"] = text
        if delta.tool_calls and self._older_functions:
            first = delta.tool_calls[0]
            arguments = "".join(call.arguments for call in delta.tool_calls if call.index == 0)
            fields["function_call"] = _function(first.name if first.index == 0 else "", arguments)
        elif delta.tool_calls:
            fields["tool_calls"] = [_tool_call(call) for call in delta.tool_calls]
        return fields

    def _logprobs(self, delta: pb.Delta) -> Json:
        return {"content": token_logprobs(delta.logprobs), "refusal": None}

    def _finish_reason(self, delta: pb.Delta) -> str:
        if self._older_functions and delta.finish_reason == "tool_calls":
            return "function_call"
        return delta.finish_reason


def _chunk_choice(index: int, fields: Json) -> Json:
    return {"index": index, "delta": fields, "logprobs": None, "finish_reason": None}


def _function(name: str, arguments: str) -> Json:
    return {"name": name, "arguments": arguments} if name else {"arguments": arguments}


def _tool_call(call: pb.ToolCallDelta) -> Json:
    identity = {"id": call.id, "type": "function"} if call.name else {}
    return {"index": call.index, **identity, "function": _function(call.name, call.arguments)}
