"""LocalAI's keys for vLLM. Only an external backend receives them; for the others they stay ignored."""

import json
import reprlib
from typing import Any, Final

from backends.protocol import worker_pb2 as pb
from gateway.catalog import yaml
from gateway.catalog.config import values as v
from gateway.catalog.config.parser import ParsedConfig

MAX_ENGINE_ARGS_BYTES: Final = 64 * 1024
_COUNT: Final = v.integer(0)


def _engine_args(value: Any) -> str:
    try:
        text = json.dumps(yaml.with_types(value), allow_nan=False)
    except (TypeError, ValueError):
        text = ""
    if not text.startswith("{") or len(text) > MAX_ENGINE_ARGS_BYTES:
        raise ValueError("expected a mapping of plain values, of at most 64 KiB")
    return text if value else ""


def _media_limits(value: Any) -> pb.MediaLimits:
    if not isinstance(value, dict) or not value.keys() <= {"image", "video", "audio"}:
        raise ValueError("expected a mapping with the keys image, video or audio")
    return pb.MediaLimits(**{kind: _COUNT(count) for kind, count in value.items()})


# Each is also a field of VllmSpec.
PARSERS: Final[dict[str, v.Parser]] = {
    **dict.fromkeys(("quantization", "load_format", "dtype"), v.word),
    **dict.fromkeys(("trust_remote_code", "enforce_eager", "disable_log_stats"), v.boolean),
    **dict.fromkeys(("swap_space", "max_model_len", "tensor_parallel_size"), _COUNT),
    "gpu_memory_utilization": v.number(0, 1),
    "limit_mm_per_prompt": _media_limits,
    "engine_args": _engine_args,
}
# `engine_args` can set the other, and name classes to import.
_RUN_CODE: Final = ("trust_remote_code", "engine_args")


def read_vllm_keys(parsed: ParsedConfig, confined: bool) -> pb.VllmSpec:
    """`confined` is for a config that arrived over the API or from a gallery."""
    fields = {}
    for key in (key for key in PARSERS if key in parsed.unread):
        parsed.honour(key)
        if (value := parsed.unread[key]) in (None, ""):
            continue
        try:
            fields[key] = PARSERS[key](value)
        except ValueError as error:
            parsed.reject(key, f"{error}, not {reprlib.repr(value)}", "Correct the value")
            continue
        parsed.default(key, yaml.with_types(value), parsed.place(key))
        if confined and key in _RUN_CODE and fields[key]:
            parsed.reject(
                key, "it lets the backend run other code", "Write it in the model's config yourself"
            )
    return pb.VllmSpec(**fields)
