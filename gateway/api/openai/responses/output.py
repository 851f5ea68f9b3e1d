"""Writes a response, and the events that build it up."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Final

from gateway.api.common.blocks import Block, BlockReader, Step
from gateway.api.common.generation import Generation
from gateway.api.common.wire import Json, long_named_sse, named_sse, new_id, token_logprobs
from gateway.api.http.long_json import Chunk, joined
from gateway.api.http.routing import openai_error
from gateway.api.openai.custom_tools import InputReader, input_of
from gateway.api.openai.responses.built_in import BUILT_IN
from gateway.api.openai.responses.tools import Toolbox
from gateway.errors import YardError

_ID_PREFIXES: Final = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_STEMS: Final = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
# Codex reads a failed response's code to decide whether to retry, shorten its history or stop.
_FAILURE_CODES: Final = {
    "context_length_exceeded": "context_length_exceeded",
    "queue_full": "rate_limit_exceeded",
}


def response_id_of(item_id: str) -> str:
    """An item's id holds its response's, so that a reference to it needs no index."""
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class ResponseWriter:
    def __init__(self, model: str, settings: Json, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._input = InputReader()
        self.id = new_id("resp_")
        self.reader = BlockReader()
        self._sequence = count()
        self._opened_stream = False
        self._begun: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **settings,
        }

    def finished(self, generation: Generation) -> Json:
        usage = generation.usage()
        cut_short = self.reader.last.finish_reason == "length"
        return self._begun | {
            "status": "incomplete" if cut_short else "completed",
            "completed_at": None if cut_short else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "output": [self._item(block) for block in self.reader.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
            "timings": generation.timings(),
            "llamayard": generation.receipt(),
        }

    def opening_events(self) -> Chunk:
        """Empty if a ping has sent them already."""
        names = () if self._opened_stream else ("created", "in_progress")
        self._opened_stream = True
        return joined(self._event(name, response=self._begun) for name in names)

    def ping(self) -> Chunk:
        """An event, since Codex's idle timer does not count comments.

        It holds the output so far, since a client may replace its own copy of the response with this one.
        """
        output = [self._item(block) for block in self.reader.blocks[:-1]]
        for block in self.reader.blocks[-1:]:
            # A built-in tool's call is announced only once it is whole.
            if block.kind != "call" or self._toolbox.identity_of(block.call.name).type not in BUILT_IN:
                output.append(self._item(block) | {"status": "in_progress"})
        return self.opening_events() or self._event("in_progress", response=self._begun | {"output": output})

    def step_events(self, step: Step) -> Chunk:
        block = step.block
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            place["content_index"] = 0
        elif (kind := self._toolbox.identity_of(block.call.name).type) == "custom":
            return joined(self._custom_events(step, place))
        elif kind in BUILT_IN:
            return joined(self._built_in_events(step))
        if step.action == "add":
            if block.kind == "text":
                place["logprobs"] = token_logprobs(step.logprobs)
            return self._event(f"{_EVENT_STEMS[block.kind]}.delta", **place, delta=step.text)
        return joined(self._opened(block, place) if step.action == "open" else self._closed(block, place))

    def last_event(self, response: Json) -> Chunk:
        return self._event(
            response["status"],
            response=response,
            timings=response["timings"],
            llamayard=response["llamayard"],
        )

    def error_events(self, error: YardError) -> Chunk:
        """Some clients watch for the failed response; the official ones raise at an `error` key."""
        shaped = openai_error(error)
        code = _FAILURE_CODES.get(error.code, "invalid_prompt" if error.status == 400 else "server_error")
        failed = self._begun | {"status": "failed", "error": {"code": code, "message": str(error)}}
        first = self._event("failed", response=failed)
        position = {"type": "error", "sequence_number": next(self._sequence)}
        return joined([first, named_sse(shaped["error"] | shaped | position)])

    def _opened(self, block: Block, place: Json) -> Iterator[Chunk]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind == "call":
            yield self._event("output_item.added", output_index=block.index, item=item)
        else:
            yield self._event("output_item.added", output_index=block.index, item=item | {"content": []})
            yield self._event("content_part.added", **place, part=item["content"][0])

    def _closed(self, block: Block, place: Json) -> Iterator[Chunk]:
        item, done = self._item(block), f"{_EVENT_STEMS[block.kind]}.done"
        if block.kind == "call":
            yield self._event(done, **place, name=item["name"], arguments=item["arguments"])
        else:
            part = item["content"][0]
            yield self._event(
                done, **place, **{key: part[key] for key in ("text", "logprobs") if key in part}
            )
            yield self._event("content_part.done", **place, part=part)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _custom_events(self, step: Step, place: Json) -> Iterator[Chunk]:
        if step.action == "open":
            self._input = InputReader()
            yield from self._opened(step.block, place)
        elif text := self._input.feed(step.text) if step.action == "add" else self._input.finish():
            yield self._event("custom_tool_call_input.delta", **place, delta=text)
        if step.action == "close":
            item = self._item(step.block)
            yield self._event("custom_tool_call_input.done", **place, input=item["input"])
            yield self._event("output_item.done", output_index=step.block.index, item=item)

    def _built_in_events(self, step: Step) -> Iterator[Chunk]:
        """These items hold their arguments as an object, so they are sent once that is whole."""
        if step.action == "close":
            item, index = self._item(step.block), step.block.index
            yield self._event("output_item.added", output_index=index, item=item | {"status": "in_progress"})
            yield self._event("output_item.done", output_index=index, item=item)

    def _event(self, name: str, /, **fields: object) -> Chunk:
        return long_named_sse({"type": f"response.{name}", "sequence_number": next(self._sequence), **fields})

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id.removeprefix('resp_')}_{block.index}"

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "incomplete" if block.cut_short else "completed"}
        if block.kind == "call":
            return {**self._call(block), **item, "call_id": block.call.id}
        part: Json = {"type": _EVENT_STEMS[block.kind], "text": block.text}
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [part]}
        part |= {"annotations": [], "logprobs": token_logprobs(block.logprobs)}
        return {"type": "message", **item, "role": "assistant", "content": [part]}

    def _call(self, block: Block) -> Json:
        """A call in the shape that its tool was declared in."""
        kind, name, namespace = self._toolbox.identity_of(block.call.name)
        named = {"name": name, "namespace": namespace} if namespace else {"name": name}
        if kind == "custom":
            return {"type": "custom_tool_call", **named, "input": input_of(block.text)}
        if kind in BUILT_IN and not block.cut_short and (fields := BUILT_IN[kind].call_fields(block.text)):
            return {"type": f"{kind}_call", **fields}
        return {"type": "function_call", **named, "arguments": block.text}
