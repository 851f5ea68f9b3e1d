"""Fills in what a request leaves unset, from its preset and then from its model's config."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Final

from backends.protocol import worker_pb2 as pb
from gateway.catalog import RequestDefaults, layered_sampling

_SWITCHES: Final = ("enable_thinking", "thinking")


def apply_defaults(request: pb.Request, layers: Sequence[RequestDefaults]) -> None:
    """`layers` has the highest priority first."""
    job = request.generate if request.HasField("generate") else request.tokenize
    for layer in layers:
        if request.HasField("generate") and layer.sampling.ByteSize():
            request.generate.sampling.CopyFrom(layered_sampling(layer.sampling, request.generate.sampling))
        # A chat with no messages is the worker's to refuse.
        if job.chat.messages:
            _add_system_prompt(job.chat, layer)
            _add_thinking(job.chat, layer)


def _add_system_prompt(chat: pb.Chat, layer: RequestDefaults) -> None:
    if not layer.system_prompt:
        return
    if layer.system_is_variable:
        chat.system_prompt = chat.system_prompt or layer.system_prompt
        return
    # A system message later in the chat does not count, or the start of a growing prompt would change.
    opening = takewhile(lambda message: message.role != "assistant", chat.messages)
    if not chat.context and not any(message.role in ("system", "developer") for message in opening):
        chat.messages.insert(0, pb.Message(role="system", parts=[pb.Part(text=layer.system_prompt)]))


def _add_thinking(chat: pb.Chat, layer: RequestDefaults) -> None:
    if layer.think is None and not layer.reasoning_effort and layer.reasoning_budget is None:
        return
    variables = _template_variables(chat)
    switches = (chat.think if chat.HasField("think") else None, *map(variables.get, _SWITCHES))
    think = next((switch for switch in switches if isinstance(switch, bool)), None)
    # Asking for an effort is asking to think.
    has_effort = bool(chat.reasoning_effort or variables.get("reasoning_effort"))
    if think is None and not has_effort and layer.think is not None:
        think = chat.think = layer.think
    if think is False:
        return
    if not has_effort:
        chat.reasoning_effort = layer.reasoning_effort
    if layer.reasoning_budget is not None and not chat.HasField("reasoning_budget"):
        chat.reasoning_budget = layer.reasoning_budget


def _template_variables(chat: pb.Chat) -> dict[str, object]:
    # The worker reports variables that are malformed.
    with suppress(ValueError, RecursionError):
        if isinstance(variables := json.loads(chat.template_kwargs_json), dict):
            return variables
    return {}
