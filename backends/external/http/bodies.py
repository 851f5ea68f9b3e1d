"""The body of a chat or a completion. Each field is passed on, refused, or added to `ignored`."""

import base64
import hashlib
import io
import json
import secrets
from typing import Any, Final

from PIL import Image

from backends.errors import WorkerError
from backends.external.http import engines
from backends.external.http.client import Json
from backends.external.http.failures import unsupported
from backends.external.http.proxy_call import ProxyCall
from backends.protocol import worker_pb2 as pb

_TOOL_CHOICES: Final = {
    pb.TOOL_CHOICE_AUTO: "auto",
    pb.TOOL_CHOICE_NONE: "none",
    pb.TOOL_CHOICE_REQUIRED: "required",
}
# The request fields behind those of `pb.Sampling` that have another name.
_ASKED_AS: Final = {"text_bias": "logit_bias", "infill": "samplers"}
# A server that lacks one of these samplers does just what this value asks for.
_SWITCHED_OFF: Final = {
    **dict.fromkeys(("top_k", "min_p", "mirostat", "dry_multiplier", "xtc_probability", "ignore_eos"), 0),
    **dict.fromkeys(("typical_p", "repeat_penalty"), 1),
}


def generation_body(proxy_call: ProxyCall, sampling: pb.Sampling) -> Json:
    """It always asks for a stream, so that silence shows, and a cancelled request has its count."""
    job, upstream = proxy_call.call.request.generate, proxy_call.upstream
    body = {"model": upstream.model, "stream": True, "stream_options": {"include_usage": True}}
    body |= upstream.engine.progress_fields
    body |= chat_fields(proxy_call, job.chat) if job.HasField("chat") else _completion(proxy_call, job)
    body |= _sampling(proxy_call, sampling) | _constraint(upstream.engine, job) | _cache(proxy_call)
    body |= _logprobs(proxy_call, job)
    if sampling.stop and upstream.engine is engines.LLAMA_SERVER:
        # Only then does it say which stop string ended the reply.
        body["verbose"] = True
    if job.lora:
        if not upstream.engine.has_llama_fields:
            raise unsupported("change its adapters for one request", "lora")
        body["lora"] = [{"id": each.id, "scale": each.scale} for each in job.lora]
    not_carried = {
        "truncate": job.trim,
        "n_keep": job.n_keep,
        "return_tokens": job.delta_tokens and not job.stream,
        "n_indent": job.line_limits.min_indent,
        "t_max_predict_ms": job.line_limits.max_predict_ms,
    }
    proxy_call.ignored += [name for name, value in not_carried.items() if value]
    return body


def echoes_itself(job: pb.Generate) -> bool:
    """Not every server can echo, and only the log probabilities or the text of token ids need its help."""
    return job.completion.echo and not (job.HasField("top_logprobs") or job.completion.prompt.tokens)


def chat_fields(proxy_call: ProxyCall, chat: pb.Chat) -> Json:
    """The fields that shape the prompt."""
    engine, ignored = proxy_call.upstream.engine, proxy_call.ignored
    fields: Json = {"messages": [_message(proxy_call, message) for message in chat.messages], **_tools(chat)}
    if chat.reasoning_effort:
        fields["reasoning_effort"] = chat.reasoning_effort
    if chat.tools and proxy_call.upstream.drops_tools:
        ignored.append("tools")
    if chat.context:
        ignored.append("context")
    has_budget = chat.HasField("reasoning_budget") and chat.reasoning_budget >= 0
    if not engine.renders_templates:
        if chat.continue_last:
            raise unsupported("continue the assistant's message", "continue_final_message")
        asked = {
            "think": chat.HasField("think"),
            "reasoning_budget": has_budget,
            "chat_template_kwargs": chat.template_kwargs_json,
        }
        ignored += [name for name, value in asked.items() if value]
        return fields
    variables = json.loads(chat.template_kwargs_json or "{}")
    if variables := variables | ({"enable_thinking": chat.think} if chat.HasField("think") else {}):
        fields["chat_template_kwargs"] = variables
    if has_budget:
        fields[engine.budget_field] = chat.reasoning_budget
    if chat.continue_last:
        fields["continue_final_message"] = True
    if chat.omit_generation_prompt or (chat.continue_last and engine is not engines.LLAMAYARD):
        fields["add_generation_prompt"] = False
    return fields


def _message(proxy_call: ProxyCall, message: pb.Message) -> Json:
    engine = proxy_call.upstream.engine
    # Many chat templates do not know the role `developer`.
    fields: Json = {"role": "system" if message.role == "developer" else message.role}
    if len(message.parts) > 1 or any(part.HasField("image") for part in message.parts):
        limit = proxy_call.upstream.spec.llama.max_image_pixels
        fields["content"] = [_part(part, limit) for part in message.parts]
    else:
        fields["content"] = message.parts[0].text if message.parts else ""
    fields |= {name: value for name in ("name", "tool_call_id") if (value := getattr(message, name))}
    if message.reasoning and engine.renders_templates:
        fields["reasoning" if engine is engines.VLLM else "reasoning_content"] = message.reasoning
    elif message.reasoning:
        proxy_call.ignored.append("messages[].reasoning_content")
    if message.tool_calls:
        fields["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments_json},
            }
            for call in message.tool_calls
        ]
    return fields


def _part(part: pb.Part, max_pixels: int) -> Json:
    """A picture goes as bytes, so that no caller can make the server fetch a URL."""
    if not part.HasField("image"):
        return {"type": "text", "text": part.text}
    try:
        picture = Image.open(io.BytesIO(part.image), formats=("PNG", "JPEG", "WEBP", "GIF", "BMP"))
    except (OSError, ValueError, Image.DecompressionBombError):
        raise WorkerError(
            "invalid_request", "A picture cannot be read", "Send a PNG, JPEG or WebP file"
        ) from None
    if 0 < max_pixels < picture.width * picture.height:
        cause = f"A picture has {picture.width} x {picture.height} pixels; the limit is {max_pixels}"
        raise WorkerError("invalid_request", cause, "Make it smaller, or raise MAX_IMAGE_PIXELS")
    url = f"data:{picture.get_format_mimetype()};base64,{base64.b64encode(part.image).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _tools(chat: pb.Chat) -> Json:
    # llama-server cannot be given a tool's name, but every server can be given one tool and made to call it.
    functions = [
        {"name": tool.name, "description": tool.description, "parameters": json.loads(tool.parameters_json)}
        | ({"strict": True} if tool.strict else {})
        for tool in chat.tools
        if chat.forced_tool in ("", tool.name)
    ]
    if not functions:
        return {}
    fields: Json = {"tools": [{"type": "function", "function": function} for function in functions]}
    fields["tool_choice"] = "required" if chat.forced_tool else _TOOL_CHOICES[chat.tool_choice]
    if chat.forced_tool or chat.HasField("parallel_tool_calls"):
        fields["parallel_tool_calls"] = chat.parallel_tool_calls and not chat.forced_tool
    return fields


def _completion(proxy_call: ProxyCall, job: pb.Generate) -> Json:
    completion, engine = job.completion, proxy_call.upstream.engine
    if completion.HasField("instruction"):
        raise unsupported("apply an `edit` template", "instruction")
    if completion.pieces:
        raise unsupported("take a prompt that mixes text and token ids", "prompt")
    # llama-server's /v1/completions would drop a suffix, and an echo, without a word.
    if completion.HasField("repository") or (completion.suffix and engine is engines.LLAMA_SERVER):
        raise unsupported("fill in the middle", "suffix")
    fields: Json = {"prompt": list(completion.prompt.tokens) or completion.prompt.text}
    if completion.suffix:
        fields["suffix"] = completion.suffix
    if completion.echo and not echoes_itself(job):
        if engine is engines.LLAMA_SERVER:
            raise unsupported("echo token ids or their log probabilities", "echo")
        fields["echo"] = True
    return fields


def _sampling(proxy_call: ProxyCall, sampling: pb.Sampling) -> Json:
    names, fields = proxy_call.upstream.engine.sampling, {}
    for field, value in sampling.ListFields():
        if field.name == "seed" and value == -1:
            continue
        if field.name in names:
            fields[names[field.name]] = _plain(field.name, value)
        elif _SWITCHED_OFF.get(field.name) != value:
            proxy_call.ignored.append(_ASKED_AS.get(field.name, field.name))
    return fields


def _plain(name: str, value: Any) -> object:
    match name:
        case "logit_bias":
            return {str(token): bias for token, bias in value.items()}
        case "stop":
            return list(value)
        case "samplers":
            return ["penalties", "dry", *value]
        case "dry_sequence_breakers":
            return json.loads(value)
    # As a float32, 0.1 reads back as 0.10000000149.
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _constraint(engine: engines.Engine, job: pb.Generate) -> Json:
    constraint = job.constraint
    if constraint.HasField("gbnf"):
        if engine is engines.VLLM:
            return {"structured_outputs": {"grammar": constraint.gbnf}}
        if not engine.has_llama_fields:
            raise unsupported("be held to a grammar", constraint.param)
        return {"grammar": constraint.gbnf}
    if not constraint.HasField("json_schema"):
        return {}
    schema = json.loads(constraint.json_schema)
    if job.HasField("completion") and engine is not engines.VLLM:
        if not engine.has_llama_fields:
            raise unsupported("hold a completion to a JSON schema", constraint.param)
        return {"json_schema": schema}
    if schema == {"type": "object"}:
        return {"response_format": {"type": "json_object"}}
    named = {"name": "reply", "schema": schema, "strict": True}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


def _cache(proxy_call: ProxyCall) -> Json:
    engine, llama = proxy_call.upstream.engine, proxy_call.upstream.spec.llama
    is_off = llama.HasField("prefix_cache") and not llama.prefix_cache
    if engine is engines.VLLM:
        # A scope is derived from a key's secret, so other users of the server cannot guess the salt.
        scope = secrets.token_hex() if is_off else proxy_call.call.request.cache_scope
        return {"cache_salt": hashlib.sha256(f"cache_salt {scope}".encode()).hexdigest()} if scope else {}
    if is_off and engine is engines.LLAMA_SERVER:
        return {"cache_prompt": False}
    if is_off:
        proxy_call.ignored.append("prompt_cache_all")
    return {}


def _logprobs(proxy_call: ProxyCall, job: pb.Generate) -> Json:
    if not job.HasField("top_logprobs"):
        return {}
    count = job.top_logprobs
    if proxy_call.upstream.engine is engines.LLAMA_SERVER:
        # It refuses to stream them with tools, and gives none at all when asked for no alternatives.
        if job.chat.tools:
            return {}
        count = max(count, 1)
    return {"logprobs": True, "top_logprobs": count} if job.HasField("chat") else {"logprobs": count}
