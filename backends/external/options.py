"""Our settings and requests, in the fields that LocalAI's backends read."""

import base64
import json
import random
from pathlib import Path
from typing import Any, Final

from backends.protocol import localai_pb2 as wire
from backends.protocol import worker_pb2 as pb

# The wire cannot say "unset", so these stand in, as they do in LocalAI.
_UNSET: Final = pb.Sampling(temperature=0.9, top_p=0.95, top_k=40, typical_p=1)
ALL_LAYERS = 99_999_999
INT32_LIMIT = 2**31


def model_options(spec: pb.ModelSpec) -> wire.ModelOptions:
    llama = spec.llama
    options = wire.ModelOptions(
        model=spec.weights_name,
        model_file=spec.weights
        or (str(Path(spec.models_path, spec.weights_name)) if spec.weights_name else ""),
        models_path=spec.models_path,
        threads=spec.threads,
        seed=seed(spec.sampling),
        mmap=True,
        gpu_layers=ALL_LAYERS,
        main_gpu=str(llama.main_gpu) if llama.HasField("main_gpu") else "",
        tensor_split=",".join(f"{share:g}" for share in llama.tensor_split),
        flash_attention=("on" if llama.flash_attention else "off")
        if llama.HasField("flash_attention")
        else "",
        lora_adapters=[adapter.path for adapter in llama.adapters],
        lora_scales=[adapter.scale for adapter in llama.adapters],
        overrides=llama.overrides,
        cfg_scale=spec.media.cfg_scale,
        max_images=spec.vllm.limit_mm_per_prompt.image,
        max_videos=spec.vllm.limit_mm_per_prompt.video,
        max_audios=spec.vllm.limit_mm_per_prompt.audio,
        # The catalog gives a bare name the value "true".
        options=[
            name if value == "true" else f"{name}:{value}" for name, value in sorted(spec.options.items())
        ],
    )
    _copy_namesakes(llama, options, but=("main_gpu", "flash_attention"))
    _copy_namesakes(spec.vllm, options, but=())
    return options


def predict_options(spec: pb.ModelSpec, job: pb.Generate, sampling: pb.Sampling) -> wire.PredictOptions:
    """All but the prompt. `sampling` is the request's, laid over the model's."""
    options = wire.PredictOptions(
        threads=spec.threads,
        batch=spec.llama.batch,
        n_keep=min(job.n_keep if job.HasField("n_keep") else spec.prompt.n_keep, INT32_LIMIT - 1),
        max_tokens=min(sampling.max_tokens, INT32_LIMIT - 1),
        stop=sampling.stop,
        logit_bias_json=json.dumps(dict(sampling.logit_bias)) if sampling.logit_bias else "",
        prompt_cache_all=spec.llama.prefix_cache or not spec.llama.HasField("prefix_cache"),
        grammar=job.constraint.gbnf or spec.prompt.grammar,
        seed=seed(sampling),
    )
    for source in (_UNSET, sampling):
        _copy_namesakes(source, options, but=("seed", "max_tokens"))
    if job.HasField("chat"):
        _add_chat(options, job.chat)
        options.use_tokenizer_template = spec.prompt.use_tokenizer_template
    return options


def seed(source: pb.Sampling | pb.Draw) -> int:
    """Zero on the wire is a seed like any other, so a random one is drawn here."""
    is_given = source.HasField("seed") and source.seed != -1
    return source.seed % INT32_LIMIT if is_given else random.randrange(1, INT32_LIMIT)


def _copy_namesakes(source: Any, target: Any, but: tuple[str, ...]) -> None:
    """Copy each single field that is set, where the target has one of the same name."""
    for field, value in source.ListFields():
        if field.name in target.DESCRIPTOR.fields_by_name and not field.is_repeated and field.name not in but:
            setattr(target, field.name, value)


def _add_chat(options: wire.PredictOptions, chat: pb.Chat) -> None:
    for message in chat.messages:
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments_json},
            }
            for call in message.tool_calls
        ]
        options.messages.add(
            role=message.role,
            content="".join(part.text for part in message.parts),
            name=message.name,
            tool_call_id=message.tool_call_id,
            reasoning=message.reasoning,
            tool_calls_json=json.dumps(calls) if calls else "",
        )
        options.images.extend(base64.b64encode(part.image).decode() for part in message.parts if part.image)
    options.metadata.update(chat.metadata)
    if chat.HasField("think"):
        options.metadata["enable_thinking"] = json.dumps(chat.think)
    if chat.reasoning_effort:
        options.metadata["reasoning_effort"] = chat.reasoning_effort
    if chat.tools and chat.tool_choice != pb.TOOL_CHOICE_NONE:
        options.tools_json = json.dumps(
            [{"type": "function", "function": _tool(tool)} for tool in chat.tools]
        )
        choice = "required" if chat.tool_choice == pb.TOOL_CHOICE_REQUIRED else "auto"
        forced = {"type": "function", "function": {"name": chat.forced_tool}}
        options.tool_choice_json = json.dumps(forced if chat.forced_tool else choice)


def _tool(tool: pb.Tool) -> dict[str, Any]:
    parameters = json.loads(tool.parameters_json or "{}")
    return {
        "name": tool.name,
        "description": tool.description,
        "parameters": parameters,
        "strict": tool.strict,
    }
