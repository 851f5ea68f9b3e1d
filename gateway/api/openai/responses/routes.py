"""Creates, fetches and deletes responses."""

from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, replace
from typing import Final

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json
from starlette.responses import Response

from backends.protocol import worker_pb2 as pb
from gateway.api.common.attachments import Attachments
from gateway.api.common.dispatch import resolve_model
from gateway.api.common.fields import invalid, missing
from gateway.api.common.foreign import Foreign, OrForeign
from gateway.api.common.generation import Generation, GenerationSpec, generate, prepare
from gateway.api.common.tokens import count_input
from gateway.api.common.wire import EVENT_STREAM, Json, json_response
from gateway.api.http.context import RequestContext
from gateway.api.http.long_json import Chunk, LongJson
from gateway.api.http.routing import Router
from gateway.api.http.streaming import stream_response
from gateway.api.openai.responses.items import History, Item
from gateway.api.openai.responses.output import ResponseWriter, response_id_of
from gateway.api.openai.responses.request import ResponseRequest
from gateway.api.openai.responses.store import MAX_BYTES, ResponseStore, Stored
from gateway.api.openai.responses.tools import Toolbox
from gateway.event_loop import paced

router = Router()
store = ResponseStore()


_ITEM: Final = TypeAdapter[Item | Foreign](OrForeign[Item], config={"defer_build": True})


@dataclass(frozen=True)
class _Turn:
    context: RequestContext
    body: ResponseRequest
    spec: GenerationSpec
    history: History
    # The messages before these are the instructions, or the config's system prompt.
    kept_messages: int

    async def conclude(self, writer: ResponseWriter, generation: Generation) -> Json:
        """Store the response before the client hears of its end, since it may follow up at once."""
        response = writer.finished(generation)
        if self.body.store and not await self._store(writer.id, response):
            response["store"] = False
            response["llamayard"]["ignored"].append("store")
        return response

    async def _store(self, response_id: str, response: Json) -> bool:
        text = bytearray()
        async for block in LongJson.of(response).blocks():
            text += block
            if len(text) > MAX_BYTES:
                return False
        messages = self.history.chat.messages
        conversation = pb.Chat(messages=messages[len(messages) - self.kept_messages :])
        history = replace(self.history, chat=conversation)
        items = [_without_logprobs(item) for item in response["output"]]
        # Even an empty reply is a turn: many templates insist that the roles alternate.
        for item in items or [{"role": "assistant", "content": ""}]:
            history.add(_ITEM.validate_python(item), "output")
        stored = Stored(
            bytes(text),
            conversation.SerializeToString(),
            to_json(history.tool_items),
            tuple(history.attachments.ignored),
            to_json(items),
        )
        return store.put(self.context.scope, response_id, stored)


def _without_logprobs(item: Json) -> Json:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": None} for part in item["content"]]}


async def _read_turn(context: RequestContext) -> _Turn:
    body = await context.parse(ResponseRequest)
    model = await resolve_model(context, body.model, "chat")
    earlier = None
    if body.previous_response_id:
        earlier = store.get(context.scope, body.previous_response_id, "previous_response_id")
    items = [item async for item in paced(_resolved(context.scope, body.input))]
    history: History

    def translate(attachments: Attachments) -> GenerationSpec:
        nonlocal history
        job = body.job()
        history = History(job.chat, Toolbox(), attachments)
        history.toolbox.add(body.tools, "tools")
        if earlier:
            history.resume(earlier)
        for index, item in enumerate(items):
            history.add(item, f"input[{index}]")
        body.offer(job.chat, history.toolbox)
        if not job.chat.messages:
            raise missing("input")
        ignored = body.ignored() + history.toolbox.ignored
        return GenerationSpec(model, [job], ignored, {"reasoning_effort": "reasoning.effort"})

    spec = await prepare(context, translate)
    # A large request's job is now a copy, and the first one must not stay.
    chat = spec.jobs[0].chat
    kept_messages = len(chat.messages) - bool(body.instructions)
    return _Turn(context, body, spec, replace(history, chat=chat), kept_messages)


def _resolved(scope: str, items: list[Item | Foreign]) -> Iterator[Item | Foreign]:
    referenced: set[str] = set()
    for index, item in enumerate(items):
        if isinstance(item, Foreign) or not item.is_reference:
            yield item
            continue
        param = f"input[{index}].id"
        # A few bytes of reference must not be a way to multiply a large item.
        if item.id in referenced:
            raise invalid(f"The item {item.id!r} is referred to twice", "Refer to it once", param=param)
        referenced.add(item.id)
        yield _referenced_item(scope, item.id, param)


def _referenced_item(scope: str, item_id: str, param: str) -> Item | Foreign:
    for item in from_json(store.get(scope, response_id_of(item_id), param).output_json):
        if item["id"] == item_id:
            return _ITEM.validate_python(item)
    raise invalid(f"No stored response has the item {item_id[:80]!r}", "Send the item itself", param=param)


@router.post("/v1/responses", "/responses", body=ResponseRequest)
async def create(context: RequestContext) -> Response:
    """Answer a conversation, which may continue a stored response."""
    turn = await _read_turn(context)
    writer = ResponseWriter(turn.body.model or turn.spec.model.name, turn.body.echoed(), turn.history.toolbox)
    if turn.body.stream:
        events = _events(turn, writer)
        return await stream_response(context, events, EVENT_STREAM, writer.error_events, ping=writer.ping)
    async with generate(context, turn.spec) as generation:
        await writer.reader.collect(generation.deltas)
    return json_response(await turn.conclude(writer, generation))


async def _events(turn: _Turn, writer: ResponseWriter) -> AsyncGenerator[Chunk, None]:
    async with generate(turn.context, turn.spec) as generation:
        yield writer.opening_events()
        async for step in writer.reader.steps(generation.deltas):
            yield writer.step_events(step)
    yield writer.last_event(await turn.conclude(writer, generation))


@router.post("/v1/responses/input_tokens", "/responses/input_tokens", body=ResponseRequest)
async def count_input_tokens(context: RequestContext) -> Response:
    """Count the tokens of a response's input."""
    counted = await count_input(context, (await _read_turn(context)).spec)
    return json_response({"object": "response.input_tokens"} | counted)


@router.get("/v1/responses/{id}", "/responses/{id}")
async def retrieve(context: RequestContext) -> Response:
    """Fetch a stored response."""
    if context.request.query_params.get("stream") == "true":
        raise invalid("A stored response cannot be streamed again", "Fetch it whole", param="stream")
    stored = store.get(context.scope, context.request.path_params["id"])
    return Response(stored.response_json, media_type="application/json")


@router.delete("/v1/responses/{id}", "/responses/{id}")
async def delete(context: RequestContext) -> Response:
    """Forget a stored response."""
    response_id = context.request.path_params["id"]
    store.delete(context.scope, response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})
