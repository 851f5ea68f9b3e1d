"""The llama.cpp backend: loads a model, and passes each request to the part that serves it."""

import itertools
from functools import partial
from typing import TYPE_CHECKING

from backends.base import Backend, Progress
from backends.call import Call
from backends.llama import placement
from backends.llama.attention.choice import CpuAttention
from backends.llama.engine.core import Engine
from backends.llama.engine.preprocess import Preprocessor
from backends.llama.loader import Loader
from backends.llama.native import gpus, library
from backends.llama.native.context import Context
from backends.llama.native.model import Model
from backends.llama.native.vocabulary import LlamaVocabulary
from backends.llama.offload import plan_offload
from backends.llama.options import only_encodes
from backends.llama.pictures import VisionEncoder
from backends.markers import DEFAULT_BATCH, DEFAULT_CONTEXT
from backends.protocol import worker_pb2 as pb

if TYPE_CHECKING:
    from backends.llama.encoder import Encoder


class LlamaBackend(Backend):
    def __init__(self) -> None:
        self._engine: Engine | None = None
        self._encoder: Encoder | None = None
        self._attention: CpuAttention | None = None

    def load(self, spec: pb.ModelSpec, progress: Progress) -> pb.Loaded:
        progress("devices", 0)
        found = gpus.available()
        dry_runs = itertools.count(1)
        offload = plan_offload(spec, found, lambda: progress("devices", 1 - 0.9 ** next(dry_runs)))
        spec = offload.apply(spec)
        settings = spec.llama
        progress("weights", 0)
        model = Model(spec.weights, spec, offload.plan.gpu_layers, partial(progress, "weights"))
        model.load_adapters(settings.adapters)
        vocabulary = LlamaVocabulary(model)
        loaded = pb.Loaded(abilities=["tokenize"], parallel=spec.parallel or 1)
        log: list[str] = []
        vision = None
        progress("context", 0)
        self._attention = CpuAttention(settings)
        if settings.embeddings or settings.reranking or not model.continues_text:
            log += self._load_encoder(spec, model, vocabulary, loaded)
        pooling_type = int(model.metadata(f"{model.architecture}.pooling_type") or 0)
        if model.continues_text and not only_encodes(settings, pooling_type):
            loader = Loader(spec, model, vocabulary)
            vision = _open_vision(spec, loader.context, progress)
            progress("warming up", 0)
            self._engine = loader.start(vision)
            _describe(loader, settings, loaded)
            loaded.warnings.extend(vision.warnings if vision else ())
            log += [*loader.log, *(vision.log if vision else ())]
        self._preprocessor = Preprocessor(spec, vocabulary, vision, loaded.context_size)
        if self._engine:
            loaded.abilities.extend(
                sorted(self._preprocessor.prompter.abilities | ({"vision"} if vision else set()))
            )
            loaded.warnings.extend(self._preprocessor.prompter.warnings)
        loaded.placement.CopyFrom(
            placement.measure(model.log, log, library.gpus_by_buffer_type(), offload.reason)
        )
        loaded.placement.given_up.extend(offload.given_up)
        loaded.placement.n_cpu_moe = offload.plan.n_cpu_moe
        for gpu in found:
            loaded.gpus.add(
                name=gpu.name,
                free_bytes=gpu.free_bytes,
                total_bytes=gpu.total_bytes,
                shares_ram=gpu.shares_ram,
            )
        if offload.remedy:
            loaded.warnings.append(
                f"gpu_layers is {settings.gpu_layers}, but {loaded.placement.gpu_layers} of "
                f"{loaded.placement.total_layers} layers are on a GPU: {offload.reason}. {offload.remedy}"
            )
        if any("failed to mlock" in line for line in model.log):
            loaded.warnings.append("mmlock is set, but the weights could not be locked. Raise `ulimit -l`")
        return loaded

    def _load_encoder(
        self, spec: pb.ModelSpec, model: Model, vocabulary: LlamaVocabulary, loaded: pb.Loaded
    ) -> list[str]:
        from backends.llama.encoder import Encoder

        self._encoder = encoder = Encoder(model, spec, vocabulary)
        loaded.abilities.extend(sorted(encoder.abilities))
        loaded.warnings.extend(encoder.warnings)
        loaded.context_size, loaded.threads = encoder.context_size, encoder.context.threads
        loaded.batch = encoder.context.batch_limit
        return encoder.context.log

    def submit(self, call: Call) -> None:
        """The service has already refused any job that the model's abilities leave out."""
        job = call.request.WhichOneof("job")
        if job == "tokenize":
            self._preprocessor.tokenize(call)
        elif job == "generate":
            assert self._engine
            self._preprocessor.generate(call, self._engine)
        else:
            assert self._encoder
            self._encoder.submit(call)

    def status(self) -> pb.Status:
        total = pb.Status(cpu_attention=self._attention.status() if self._attention else None)
        for status in (part.status() for part in (self._engine, self._encoder) if part):
            total.steps += status.steps
            total.busy |= status.busy
            total.kv_used += status.kv_used
            total.counters.update(status.counters)
        return total

    def close(self) -> None:
        if self._engine:
            self._engine.close()


def _open_vision(spec: pb.ModelSpec, context: Context, progress: Progress) -> VisionEncoder | None:
    if not spec.llama.mmproj:
        return None
    from backends.llama.vision import open_vision

    progress("projector", 0)
    return open_vision(context.model, spec, bool(spec.llama.main_device), context.shape.tokens)


def _describe(loader: Loader, settings: pb.LlamaSpec, loaded: pb.Loaded) -> None:
    context = loader.context
    loaded.abilities.extend(("chat", "completion"))
    loaded.warnings.extend(loader.warnings)
    loaded.context_size = settings.context_size or DEFAULT_CONTEXT
    loaded.kv_pool, loaded.threads, loaded.parallel = context.cells, context.threads, loader.parallel
    loaded.batch = min(settings.batch or DEFAULT_BATCH, context.batch_limit)
