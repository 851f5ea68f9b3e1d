"""Builds the engine of a model that generates text."""

import time
from pathlib import Path

from backends.errors import WorkerError
from backends.llama.cache.disk import Disk
from backends.llama.cache.host_cache import HostCache
from backends.llama.cache.identity import identity
from backends.llama.cache.prefix_cache import PrefixCache
from backends.llama.costs import StepCosts
from backends.llama.drafting import asks_for_mtp, speculates
from backends.llama.engine.core import Engine
from backends.llama.engine.long_prefill import LongPrefill
from backends.llama.engine.model_runner import ModelRunner
from backends.llama.engine.scheduler import SchedulerConfig
from backends.llama.engine.speculation.draft_model import DraftModel
from backends.llama.engine.speculation.mtp_head import MtpHead
from backends.llama.engine.speculation.reply_index import ReplyIndex
from backends.llama.engine.speculator import DEFAULT_MAX_DRAFT, Speculator
from backends.llama.fit import NO_DEVICE
from backends.llama.native.context import Context, Shape
from backends.llama.native.model import Model
from backends.llama.native.mtp import HeadContext
from backends.llama.native.vocabulary import LlamaVocabulary
from backends.llama.options import batch_limit, switched_on
from backends.llama.pictures import VisionEncoder
from backends.markers import DEFAULT_CONTEXT
from backends.protocol import worker_pb2 as pb
from backends.sequences import MAX_SEQUENCES, output_rows, sequence_ids, ubatch_tokens

DRAFT_BATCH, DRAFT_WARM_UP = 128, 8
# Related models pad their vocabularies to different sizes.
MAX_VOCABULARY_GAP = 256


def shape_for(spec: pb.ModelSpec, stateful: bool) -> Shape:
    settings = spec.llama
    sequences = sequence_ids(spec.parallel, stateful)
    outputs = output_rows(sequences)
    tokens = ubatch_tokens(batch_limit(spec), sequences, bool(settings.mmproj))
    cells = max(settings.kv_pool, settings.context_size or DEFAULT_CONTEXT, outputs)
    return Shape(cells, min(tokens, cells), sequences, outputs, short_windows=stateful)


def _overrules_attention_factor(settings: pb.LlamaSpec, model: Model) -> bool:
    is_yarn = (settings.rope_scaling or model.metadata(f"{model.architecture}.rope.scaling.type")) == "yarn"
    is_mixed = settings.yarn_ext_factor >= 0 and settings.HasField("yarn_ext_factor")
    return settings.HasField("yarn_attn_factor") and (settings.yarn_ext_factor > 0 if is_mixed else is_yarn)


class Loader:
    def __init__(self, spec: pb.ModelSpec, model: Model, vocabulary: LlamaVocabulary) -> None:
        self._spec = spec
        self._vocabulary = vocabulary
        shape = shape_for(spec, model.stateful)
        self.context = Context(model, spec, shape, n_batch=max(shape.tokens, spec.llama.batch))
        self.log = list(self.context.log)
        self.warnings: list[str] = []
        self.parallel = min(spec.parallel or 1, shape.sequences)
        if self.parallel < spec.parallel:
            self.warnings.append(
                f"parallel is {spec.parallel}, but llama.cpp holds {MAX_SEQUENCES} sequences"
            )
        if _overrules_attention_factor(spec.llama, model):
            self.warnings.append(
                "yarn_attn_factor is ignored: llama.cpp derives it unless yarn_ext_factor is 0"
            )

    def start(self, vision: VisionEncoder | None) -> Engine:
        context, costs = self.context, StepCosts()
        can_roll_back = self._warm_up(costs)
        reuse = switched_on(self._spec.llama, "prefix_cache")
        cache = PrefixCache(
            context, costs, self._host_cache() if reuse else None, can_roll_back=can_roll_back, reuse=reuse
        )
        speculator = self._speculator(costs, can_roll_back)
        # A long prefill step must be abortable. A GPU cannot stop one, and a recurrent state cannot undo it.
        long_prefill = LongPrefill(context) if can_roll_back and not context.model.uses_gpu else None
        shape = context.shape
        max_batch_tokens = min(batch_limit(self._spec), shape.tokens)
        config = SchedulerConfig(
            max_batch_tokens, shape.outputs, shape.sequences, self.parallel, context.model.uses_gpu
        )
        runner = ModelRunner(context, vision, long_prefill, speculator.head if speculator else None)
        return Engine(config, runner, cache, costs, speculator, long_prefill)

    def _warm_up(self, costs: StepCosts) -> bool:
        """Decode two tokens, so that a broken model fails its load. Returns whether state can roll back."""
        context = self.context
        for position in range(2):
            context.add(0, [self._vocabulary.roles.get("bos", 0)], position, 1)
            started = time.perf_counter()
            context.decode()
        costs.observe(1, 1, time.perf_counter() - started)
        can_roll_back = not context.model.recurrent and context.truncate(0, 1)
        context.truncate(0)
        return can_roll_back

    def _host_cache(self) -> HostCache | None:
        settings = self._spec.llama.saved_cache
        if settings.disk_bytes and settings.directory:
            try:
                disk = Disk(Path(settings.directory), identity(self._spec, self.context), settings.disk_bytes)
                disk.trim()
                return HostCache(settings.ram_bytes, disk)
            except OSError as error:
                self.warnings.append(f"The prompt cache cannot use the disk: {error}. Check STATE_PATH")
        return HostCache(settings.ram_bytes, None) if settings.ram_bytes else None

    def _speculator(self, costs: StepCosts, can_roll_back: bool) -> Speculator | None:
        spec, context = self._spec, self.context
        settings = spec.llama
        if not (speculates(spec) and (can_roll_back or context.snapshots)):
            why = "this model cannot take a wrong token back" if speculates(spec) else "speculation is off"
            if settings.draft_model or asks_for_mtp(spec):
                key = "draft_model" if settings.draft_model else "spec_type"
                self.warnings.append(f"{key} is ignored: {why}")
            return None
        model = self._draft_model() if settings.draft_model else self._mtp_head()
        # A model without a prefix cache keeps nothing of one request for the next.
        replies = ReplyIndex() if switched_on(settings, "prefix_cache") else None
        return Speculator(costs, settings.n_draft or DEFAULT_MAX_DRAFT, model, context.snapshots, replies)

    def _mtp_head(self) -> MtpHead | None:
        if not self.context.feeds_mtp_head:
            if asks_for_mtp(self._spec):
                self.warnings.append("spec_type is draft-mtp, but the model has no MTP head that can be used")
            return None
        context = HeadContext(self.context, self._spec)
        self.log += context.log
        context.warm_up()
        return MtpHead(context)

    def _draft_model(self) -> DraftModel | None:
        settings = self._spec.llama
        # Rope settings, overrides and adapters describe the main model alone.
        spec = pb.ModelSpec(threads=self._spec.threads)
        spec.llama.repack = switched_on(settings, "repack")
        spec.llama.speculation = False
        if settings.HasField("mmap"):
            spec.llama.mmap = settings.mmap
        spec.llama.devices.append(settings.main_device or NO_DEVICE)
        model = Model(settings.draft_model, spec, -1 if settings.main_device else 0)
        if not model.continues_text:
            model.close()
            self.warnings.append("draft_model is ignored: it is not a model that continues text")
            return None
        ours, theirs = self._vocabulary, LlamaVocabulary(model)
        size = min(ours.size, theirs.size)
        samples = range(0, size - MAX_VOCABULARY_GAP, max(1, size // 500))
        differs = sum(ours.piece(token) != theirs.piece(token) for token in samples) > len(samples) // 50
        if differs or abs(ours.size - theirs.size) > MAX_VOCABULARY_GAP:
            raise WorkerError(
                "model_load_failed",
                f"The draft_model {settings.draft_model} has another vocabulary than the model",
                "Use a smaller model of the same family, or remove draft_model",
            )
        cells = settings.context_size or DEFAULT_CONTEXT
        if model.trained_context < cells and model.architecture in ("gpt2", "starcoder"):
            model.close()
            self.warnings.append(f"draft_model is ignored: it has only {model.trained_context} positions")
            return None
        ids = 1 + model.recurrent
        context = Context(model, spec, Shape(max(cells, DRAFT_BATCH), DRAFT_BATCH, ids, ids))
        # Warm it up now. It is first needed in the middle of a reply, which a faulty kernel would end.
        context.add(0, [0] * DRAFT_WARM_UP, 0, 1)
        context.decode()
        context.truncate(0)
        self.log += model.log + context.log
        return DraftModel(context, size)
