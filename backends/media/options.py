"""The YAML `options` of the audio and image backends. The catalog imports this, so it stays light."""

from collections.abc import Sequence
from pathlib import Path
from typing import Final

from backends.errors import WorkerError
from backends.protocol import worker_pb2 as pb

# LocalAI's default for a picture.
DEFAULT_STEPS: Final = 15
# These two groups have the names of the fields that they set in stable-diffusion.cpp.
DIFFUSION_FILES: Final = ("vae_path", "clip_l_path", "clip_g_path", "t5xxl_path", "llm_path", "taesd_path")
DIFFUSION_FLAGS: Final = (
    "diffusion_conv_direct",
    "diffusion_flash_attn",
    "flash_attn",
    "keep_clip_on_cpu",
    "keep_vae_on_cpu",
    "offload_params_to_cpu",
    "vae_conv_direct",
    "vae_decode_only",
)

HONOURED: Final = {
    "whisper": frozenset({"beam_size"}),
    "piper": frozenset({"length_scale", "noise_scale", "noise_w", "sentence_silence"}),
    "diffusion": frozenset(
        {"diffusion_model", "sampler", "scheduler", "guidance", "flow_shift", "clip_skip", "vae_tiling"}
    ).union(DIFFUSION_FILES, DIFFUSION_FLAGS),
}

_FLAGS: Final = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


class Options:
    """Typed readers. A bad value refuses the load, naming the option and the file."""

    def __init__(self, spec: pb.ModelSpec) -> None:
        self._spec = spec

    def number(self, name: str, low: float, high: float) -> float | None:
        if (text := self._text(name)) is None:
            return None
        try:
            if low <= (value := float(text)) <= high:
                return value
        except ValueError:
            pass
        raise self._wrong(name, f"a number from {low:g} to {high:g}")

    def integer(self, name: str, low: int, high: int) -> int | None:
        if (value := self.number(name, low, high)) is None:
            return None
        if not value.is_integer():
            raise self._wrong(name, "a whole number")
        return int(value)

    def flag(self, name: str) -> bool | None:
        if (text := self._text(name)) is None:
            return None
        if text.lower() not in _FLAGS:
            raise self._wrong(name, "true or false")
        return _FLAGS[text.lower()]

    def choice(self, name: str, choices: Sequence[str]) -> int | None:
        """The index of the value among `choices`."""
        if (text := self._text(name)) is None:
            return None
        if text.lower() not in choices:
            raise self._wrong(name, f"one of {', '.join(choices)}")
        return choices.index(text.lower())

    def file(self, name: str) -> Path | None:
        if (text := self._text(name)) is None:
            return None
        if not (path := Path(self._spec.models_path, text)).is_file():
            raise self._wrong(name, f"a file in {self._spec.models_path}")
        return path

    def _text(self, name: str) -> str | None:
        return self._spec.options[name].strip() if name in self._spec.options else None

    def _wrong(self, name: str, expected: str) -> WorkerError:
        return WorkerError(
            "model_config_invalid",
            f"The option {name} is {self._spec.options[name]!r}, but must be {expected}",
            f"Correct it in {config_of(self._spec)}",
        )


def config_of(spec: pb.ModelSpec) -> str:
    """Where a remedy sends the user."""
    return spec.config_path or f"a config for {spec.name!r}"
