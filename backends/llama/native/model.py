"""A model's weights and adapters."""

import ctypes
import mmap
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from backends.errors import WorkerError
from backends.llama.drafting import loads_mtp, uses_mtp
from backends.llama.native import gguf_file, gpus, library
from backends.llama.native.failures import load_failure
from backends.llama.native.library import lib
from backends.llama.options import switched_on
from backends.protocol import worker_pb2 as pb

_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"
_LOAD_AUTO, _LOAD_PLAIN, _LOAD_MMAP, _LOAD_MLOCK, _LOAD_MMAP_MLOCK = -1, 0, 1, 2, 3
_OVERRIDE_BYTES = 127
_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_COPIED = re.compile(r"(?<!\S)(?!CPU |CPU_Mapped )\S+ model buffer size")


class _BufferOverride(ctypes.Structure):
    """`llama_model_tensor_buft_override`."""

    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


class Model:
    """Loads `path` with the settings in `spec`. A dry run reads the header and allocates nothing."""

    def __init__(
        self,
        path: str,
        spec: pb.ModelSpec,
        gpu_layers: int = 0,
        progress: Callable[[float], object] = lambda _: None,
        *,
        dry_run: bool = False,
    ) -> None:
        library.start()
        # llama.cpp keeps pointers into these.
        self._params = params = _parameters(spec, gpu_layers, dry_run)
        params.progress_callback = lib.llama_progress_callback(lambda done, _: (progress(done), True)[1])
        with library.captured_log() as self.log:
            self.pointer = lib.llama_model_load_from_file(os.fsencode(path), params)
        if not self.pointer:
            raise load_failure(f"the weights in {path}", self.log)
        if not (dry_run or spec.llama.mlock) and _COPIED.search("".join(self.log)):
            _release_mapped_pages(path)
        self.uses_gpu = gpu_layers != 0
        self.architecture = self.metadata("general.architecture") or ""
        self.layers: int = lib.llama_model_n_layer(self.pointer)
        self.trained_context: int = lib.llama_model_n_ctx_train(self.pointer)
        self.window: int = lib.llama_model_n_swa(self.pointer)
        self.recurrent = bool(
            lib.llama_model_is_recurrent(self.pointer) or lib.llama_model_is_hybrid(self.pointer)
        )
        # Whether each sequence id costs a state or a window of its own.
        self.stateful = self.recurrent or self.window > 0
        # A header can count a head whose weights were left out, and llama.cpp would abort on using it.
        self.has_mtp_head = uses_mtp(
            spec, self.architecture, lib.llama_model_n_layer_nextn(self.pointer)
        ) and any(gguf_file.find(shard, f"blk.{self.layers}.nextn.eh_proj.weight") for shard in shards(path))
        self.adapters: list[tuple[int, float]] = []

    def metadata(self, key: str) -> str | None:
        """A scalar from the GGUF header, as text."""
        buffer = ctypes.create_string_buffer(1024)
        found = lib.llama_model_meta_val_str(self.pointer, key.encode(), buffer, len(buffer)) >= 0
        return buffer.value.decode(errors="replace") if found else None

    @property
    def continues_text(self) -> bool:
        """A causal decoder alone: neither an encoder such as BERT or T5, nor a diffusion model."""
        return bool(
            lib.llama_model_has_decoder(self.pointer)
            and not lib.llama_model_has_encoder(self.pointer)
            and not lib.llama_model_is_diffusion(self.pointer)
            and self.metadata(f"{self.architecture}.attention.causal") != "false"
            and "bert" not in self.architecture
        )

    def load_adapters(self, adapters: Sequence[pb.Adapter]) -> None:
        """Contexts made afterwards apply these."""
        for adapter in adapters:
            with library.captured_log() as log:
                pointer = lib.llama_adapter_lora_init(self.pointer, os.fsencode(adapter.path))
            if not pointer:
                raise load_failure(f"the adapter {adapter.path}", log)
            self.log += log
            self.adapters.append((pointer, adapter.scale))

    def close(self) -> None:
        lib.llama_model_free(self.pointer)


def _release_mapped_pages(path: str) -> None:
    """Weights that were repacked or sent to a GPU would stay resident twice. Pages in use fault back in."""
    advise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )
    files = {os.path.realpath(shard) for shard in shards(path)}
    with suppress(FileNotFoundError):
        for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
            span, *_, name = line.split(maxsplit=5)
            if name in files:
                start, end = (int(address, 16) for address in span.split("-"))
                advise(start, end - start, mmap.MADV_DONTNEED)


def shards(path: str) -> list[str]:
    """Every file of weights that may be split."""
    if not (found := _SHARD.search(path)):
        return [path]
    stem, total = path[: found.start()], found[1]
    return [f"{stem}-{number:05}-of-{total}.gguf" for number in range(1, int(total) + 1)]


def _parameters(spec: pb.ModelSpec, gpu_layers: int, dry_run: bool) -> Any:
    settings = spec.llama
    params = lib.llama_model_default_params()
    params.n_gpu_layers = gpu_layers
    params.no_alloc = dry_run
    params.load_mtp = loads_mtp(spec)
    params.use_extra_bufts = switched_on(settings, "repack")
    params.load_mode = _LOAD_PLAIN if dry_run else _load_mode(settings)
    # `devices` and `tensor_buft_overrides` are bound as bare pointers. A cast keeps its array alive.
    if settings.devices:
        handles = list(filter(None, map(gpus.handle, settings.devices)))
        params.devices = ctypes.cast((ctypes.c_void_p * (len(handles) + 1))(*handles), ctypes.c_void_p)
    if gpu_layers and settings.n_cpu_moe:
        layers = "|".join(map(str, range(settings.n_cpu_moe)))
        in_ram = library.bind("ggml_backend_cpu_buffer_type", ctypes.c_void_p)()
        rules = (_BufferOverride * 2)(_BufferOverride(rf"blk\.({layers}){_EXPERTS}".encode(), in_ram))
        params.tensor_buft_overrides = ctypes.cast(rules, ctypes.c_void_p)
    if settings.tensor_split:
        most = lib.llama_max_devices()
        params.tensor_split = (ctypes.c_float * most)(*settings.tensor_split[:most])
    if settings.overrides:
        # An entry with an empty key ends the list.
        overrides = lib.llama_model_kv_override * (len(settings.overrides) + 1)
        params.kv_overrides = overrides(*map(_override, settings.overrides))
    return params


def _load_mode(settings: pb.LlamaSpec) -> int:
    if settings.HasField("mmap") and not settings.mmap:
        return _LOAD_MLOCK if settings.mlock else _LOAD_PLAIN
    if settings.mlock:
        return _LOAD_MMAP_MLOCK
    return _LOAD_MMAP if settings.mmap else _LOAD_AUTO


def _override(text: str) -> Any:
    key, _, typed = text.partition("=")
    kind, _, value = typed.partition(":")
    entry = lib.llama_model_kv_override()
    try:
        if not key or max(len(key.encode()), len(value.encode())) > _OVERRIDE_BYTES:
            raise ValueError(text)
        entry.key = key.encode()
        entry.tag = ("int", "float", "bool", "str").index(kind)
        if kind == "int":
            entry.value.val_i64 = int(value)
        elif kind == "float":
            entry.value.val_f64 = float(value)
        elif kind == "bool":
            entry.value.val_bool = bool(("false", "true").index(value.lower()))
        else:
            entry.value.val_str = value.encode()
    except ValueError:
        raise WorkerError(
            "model_load_failed",
            f"The entry {text!r} in overrides is not valid",
            f"Write key=type:value with the type int, float, bool or str, in {_OVERRIDE_BYTES} bytes a side",
        ) from None
    return entry
