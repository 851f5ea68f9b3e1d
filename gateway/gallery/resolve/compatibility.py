"""Whether this server can run an entry, checked before anything is downloaded."""

import functools
import os
from dataclasses import dataclass
from typing import Any, Final

from gateway import machine
from gateway.catalog import backends
from gateway.catalog.config.entries import fields_of
from gateway.catalog.weights.formats import NCNN_CAUSE, NCNN_FOLDER, NCNN_REMEDY, is_named_ggml
from gateway.errors import YardError
from gateway.gallery import archives
from gateway.net import uris
from gateway.settings import Settings
from gateway.units import format_bytes

_BY_SUFFIX: Final = {"onnx": "piper", "safetensors": "diffusion", "ckpt": "diffusion"}


@dataclass(frozen=True)
class Compatibility:
    # None when that cannot be told.
    runs_here: bool | None = True
    cause: str = ""
    remedy: str = ""
    # Nothing that the operator could do later would make the model run, so it is not downloaded.
    is_unfixable: bool = False
    # Only the files are at fault: the config would run with other weights.
    is_config_usable: bool = False

    @property
    def reason(self) -> str:
        return str(YardError("", self.cause, self.remedy))


class CompatibilityChecker:
    """Looks at the machine once, so make one for each search or install."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._ram_bytes = machine.memory().total_bytes
        self._extras: dict[str, YardError | None] = {}

    def check(self, config: dict[str, Any], filenames: list[str], size_bytes: int) -> Compatibility:
        fields = fields_of(config)
        parameters = fields.get("parameters")
        named = str(fields_of(parameters).get("model", "") if isinstance(parameters, dict) else "")
        weights = named.lower()
        name = str(fields.get("backend") or _BY_SUFFIX.get(weights.rpartition(".")[2], "llama"))
        try:
            backend = backends.resolve(name, self._settings)
        except YardError as error:
            return Compatibility(False, error.cause, error.remedy, is_unfixable=True)
        if not backend.is_built_in:
            return Compatibility()
        is_ncnn = weights == NCNN_FOLDER or any(each.endswith(".param") for each in filenames)
        if backend.name == "diffusion" and is_ncnn:
            cause = f"The backend {name!r} {NCNN_CAUSE}"
            return Compatibility(False, cause, NCNN_REMEDY, is_unfixable=True, is_config_usable=True)
        if backend.dropped and not weights.endswith(".gguf"):
            cause = f"The backend {name!r} is not supported: llama.cpp has dropped {backend.dropped}"
            return Compatibility(False, cause, "Choose a newer model, as GGUF", is_unfixable=True)
        if (
            backend.name == "llama"
            and named in filenames
            and (is_named_ggml(named) or weights.endswith(".bin"))
        ):
            # Some GGUF files end in .bin too.
            runs, how_sure = (False, "is") if is_named_ggml(named) else (None, "may be")
            cause = f"By its name, {named} {how_sure} a 2023 GGML file, which {name!r} no longer loads"
            return Compatibility(
                runs, cause, "If it is a ggmlv3 Llama, `llamayard convert` makes a GGUF of it"
            )
        if missing := self._missing_extra(backend):
            return Compatibility(False, missing.cause, missing.remedy)
        if not self._settings.ray_address and size_bytes > self._ram_bytes and size_bytes > self.memory_bytes:
            sizes = f"{format_bytes(size_bytes)}, and this machine has {format_bytes(self.memory_bytes)}"
            return Compatibility(
                False, f"Its weights take {sizes} of memory", "Choose a smaller quantisation"
            )
        if named and not backend.hub_owner and not self._will_exist(named, filenames):
            cause = f"The entry does not bring its weights, {named[:200]}"
            return Compatibility(None, cause, "Put that file in the models folder")
        return Compatibility()

    @functools.cached_property
    def memory_bytes(self) -> int:
        """RAM plus GPU memory. It is cached because querying the GPUs is slow."""
        return self._ram_bytes + sum(gpu.total_bytes for gpu in machine.gpus())

    def _will_exist(self, weights: str, filenames: list[str]) -> bool:
        if weights in filenames or uris.is_uri(weights) or any(map(archives.is_archive, filenames)):
            return True
        path = os.path.normpath(weights)
        return path in map(os.path.normpath, filenames) or os.path.exists(self._settings.models_path / path)

    def _missing_extra(self, backend: backends.Backend) -> YardError | None:
        if backend.extra and not self._settings.ray_address and backend.name not in self._extras:
            from gateway.fleet.launch.preflight import missing_extra

            self._extras[backend.name] = missing_extra(backend.extra, f"The {backend.name} backend")
        return self._extras.get(backend.name)
