"""LocalAI's settings that have no direct equivalent here."""

from collections.abc import Callable
from typing import Any, Final

from gateway.settings import values


def _when_on(**fields: Any) -> Callable[[str], dict[str, Any]]:
    return lambda text: fields if values.boolean(text) else {}


# Each gives fields of Settings, which our own names override.
SWITCHES: Final[dict[str, Callable[[str], dict[str, Any]]]] = {
    "SINGLE_ACTIVE_BACKEND": _when_on(max_loaded_models=1),
    "WATCHDOG_IDLE": _when_on(keep_alive_s=15 * 60.0),
    "WATCHDOG_BUSY": _when_on(stall_timeout_s=5 * 60.0),
    "LOG_LEVEL": lambda text: {"debug": text.lower() in ("debug", "trace")},
    "LOG_FORMAT": lambda text: {"log_json": text.lower() == "json"},
    "GENERATED_CONTENT_PATH": lambda text: {"image_path": values.path(text) / "images"},
}

RETIRED: Final = {
    "BUILD_TYPE": "it is chosen at build time, by `make install BUILD_TYPE=cublas` or the CUDA image",
    "GO_TAGS": "backends are extras now: [image] for stablediffusion, [speech] for tts",
    "REBUILD": "the image picks the kernels for this CPU at run time; `make install` builds natively",
    "F16": "the KV cache is 16-bit unless a model sets cache_type_k and cache_type_v",
    "AUDIO_PATH": "audio goes straight to the client and is not stored",
    "BACKEND_ASSETS_PATH": "backends are installed with the package",
    "BACKENDS_PATH": "backends are installed with the package",
    "PARALLEL_REQUESTS": "requests always run in parallel; a model's `parallel` key sets how many",
}

BOOLEANS: Final = {"SINGLE_ACTIVE_BACKEND", "WATCHDOG_IDLE", "WATCHDOG_BUSY", "F16", "PARALLEL_REQUESTS"}
NAMES: Final = {*SWITCHES, *RETIRED}
