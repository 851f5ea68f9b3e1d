"""/v1/chat/completions."""

from collections.abc import Iterable, Iterator
from functools import partial

from starlette.responses import Response

from backends.protocol import worker_pb2 as pb
from gateway.api.common.attachments import Attachments
from gateway.api.common.dispatch import resolve_model
from gateway.api.common.foreign import Foreign
from gateway.api.common.generation import GenerationSpec, prepare
from gateway.api.common.tokens import counting_request, run_tokenizer
from gateway.api.common.wire import Json, json_response, token_logprobs
from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Router
from gateway.api.openai.chat_request import ChatRequest
from gateway.api.openai.custom_tools import InputReader, input_of
from gateway.api.openai.reply import answer
from gateway.api.openai.request import GenerationRequest
from gateway.catalog import Model

_REPLY_FIELDS = {
    *GenerationRequest.model_fields,
    "max_tokens",
    "max_completion_tokens",
    "logprobs",
    "top_logprobs",
} - {"model"}

router = Router()


@router.post("/v1/chat/completions", "/chat/completions", body=ChatRequest)
async def chat(context: RequestContext) -> Response:
    """Answer a conversation."""
    body = await context.parse(ChatRequest)
    model = await resolve_model(context, body.model, "chat")
    return await answer(
        context, body, await prepare(context, partial(_spec, body, model)), ChatFormatter(body)
    )


class TemplateRequest(ChatRequest):
    add_generation_prompt: bool = True


@router.post("/apply-template", body=TemplateRequest)
async def apply_template(context: RequestContext) -> Response:
    """Give the prompt that a conversation would become, as llama-server does."""
    body = await context.parse(TemplateRequest)
    model = await resolve_model(context, body.model, "chat")
    spec = await prepare(context, partial(_spec, body, model))
    request = counting_request(spec)
    job = request.tokenize
    job.render = True
    job.chat.omit_generation_prompt = not (body.add_generation_prompt or body.continue_final_message)
    # These shape a reply, and there is none.
    ignored = [*spec.ignored, *sorted(body.model_fields_set & _REPLY_FIELDS)]
    del spec
    result, receipt = await run_tokenizer(context, model, request, ignored)
    return json_response({"prompt": result.text, "llamayard": receipt})


def _spec(body: ChatRequest, model: Model, attachments: Attachments) -> GenerationSpec:
    return GenerationSpec(
        model, [body.translate(attachments, set(model.spec.prompt.roles))], list(_ignored(body, model))
    )


def _ignored(body: ChatRequest, model: Model) -> Iterator[str]:
    yield from body.ignored()
    yield from body.overruled(body.max_completion_tokens or body.max_tokens)
    yield from (f"tools[type={tool.type}]" for tool in body.tools if isinstance(tool, Foreign))
    if body.wants_unusable_tool:
        yield "tool_choice"
    if any(tool.grammar for tool in body.custom_tools):
        yield "tools[].custom.format"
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
        self._custom_names = {tool.name for tool in body.custom_tools}
        # For each choice whose latest call is of a custom tool, that call's index and reader.
        self._inputs: dict[int, tuple[int, InputReader]] = {}

    def whole(self, choice: pb.Delta) -> Json:
        message = {"role": "assistant", "content": None if choice.tool_calls else "", "refusal": None}
        fields = self._fields(choice)
        if "tool_calls" in fields:
            fields["tool_calls"] = [self._whole_call(call) for call in choice.tool_calls]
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

    def _whole_call(self, call: pb.ToolCallDelta) -> Json:
        is_custom = call.name in self._custom_names
        fields = _custom_call(call, input_of(call.arguments)) if is_custom else _tool_call(call)
        del fields["index"]
        return fields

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
        elif calls := list(self._calls(delta)):
            fields["tool_calls"] = calls
        return fields

    def _calls(self, delta: pb.Delta) -> Iterator[Json]:
        for call in delta.tool_calls:
            if call.name:
                yield from self._close_custom(delta.choice)
                if call.name in self._custom_names:
                    self._inputs[delta.choice] = call.index, InputReader()
            if delta.choice in self._inputs:
                yield _custom_call(call, self._inputs[delta.choice][1].feed(call.arguments))
            else:
                yield _tool_call(call)
        if delta.finish_reason:
            yield from self._close_custom(delta.choice)

    def _close_custom(self, choice: int) -> Iterator[Json]:
        if choice in self._inputs:
            index, reader = self._inputs.pop(choice)
            if rest := reader.finish():
                yield {"index": index, "custom": {"input": rest}}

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


def _custom_call(call: pb.ToolCallDelta, text: str) -> Json:
    if not call.name:
        return {"index": call.index, "custom": {"input": text}}
    return {
        "index": call.index,
        "id": call.id,
        "type": "custom",
        "custom": {"name": call.name, "input": text},
    }
