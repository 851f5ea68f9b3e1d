"""Tokenizing, which OpenAI's API lacks, by each engine's own routes."""

import asyncio

from backends.errors import WorkerError
from backends.external.http import bodies, engines, wire
from backends.external.http.client import Json, ReplyT
from backends.external.http.proxy_call import ProxyCall
from backends.protocol import worker_pb2 as pb


async def tokenize(proxy_call: ProxyCall) -> pb.Finished:
    job, upstream = proxy_call.call.request.tokenize, proxy_call.upstream
    if upstream.engine is engines.OTHER:
        cause = f"The external backend of {upstream.spec.name!r} has no known route for tokenizing"
        raise WorkerError("unsupported_operation", cause, "Name a model that supports tokenize", "model")
    if job.HasField("detokenize"):
        return pb.Finished(text=await _decode(proxy_call, list(job.detokenize.tokens)))
    if job.HasField("chat"):
        return await _of_chat(proxy_call, await asyncio.to_thread(bodies.chat_fields, proxy_call, job.chat))
    ids = await encode(proxy_call, job.text, job.add_special)
    return pb.Finished(tokens=ids, prompt_tokens=len(ids))


async def encode(proxy_call: ProxyCall, text: str, add_special: bool) -> list[int]:
    is_vllm = proxy_call.upstream.engine is engines.VLLM
    body = (
        {"prompt": text, "add_special_tokens": add_special}
        if is_vllm
        else {"content": text, "add_special": add_special}
    )
    return (await _ask(proxy_call, "/tokenize", body, wire.Tokens)).tokens


async def _decode(proxy_call: ProxyCall, ids: list[int]) -> str:
    return (await _ask(proxy_call, "/detokenize", {"tokens": ids}, wire.Text)).text


async def _of_chat(proxy_call: ProxyCall, chat: Json) -> pb.Finished:
    engine, render = proxy_call.upstream.engine, proxy_call.call.request.tokenize.render
    if engine is engines.VLLM:
        ids = (await _ask(proxy_call, "/tokenize", chat, wire.Tokens)).tokens
        return (
            pb.Finished(text=await _decode(proxy_call, ids))
            if render
            else pb.Finished(prompt_tokens=len(ids))
        )
    text = (await _ask(proxy_call, "/apply-template", chat, wire.Text)).text
    if render:
        return pb.Finished(text=text)
    if any(
        part.HasField("image")
        for message in proxy_call.call.request.tokenize.chat.messages
        for part in message.parts
    ):
        proxy_call.ignored.append("images")
    # llama-server leaves the BOS token out of a rendered prompt.
    ids = await encode(proxy_call, text, add_special=engine is engines.LLAMA_SERVER)
    return pb.Finished(prompt_tokens=len(ids))


async def _ask(proxy_call: ProxyCall, path: str, body: Json, shape: type[ReplyT]) -> ReplyT:
    return await proxy_call.client.ask(path, {"model": proxy_call.upstream.model} | body, shape, at_root=True)
