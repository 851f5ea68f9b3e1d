"""Chooses a context size and a KV pool that fit the memory, where the config leaves them unset."""

from bisect import bisect_left
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self

from backends.protocol import worker_pb2 as pb
from backends.sequences import affordable_parallel, is_costly
from gateway.catalog import Model
from gateway.catalog.config.defaults import DEFAULT, MIN_DEFAULT_CONTEXT
from gateway.fleet.memory.estimate import POOL_STEP, Estimate, Shape, estimate, shape_of, weights_bytes

MIN_CONTEXT = 512
# A default context is reduced, where that helps, until this share of the memory stays free.
HEADROOM = 0.15
# A default context, and its pool, grow into this share of the free memory.
CONTEXT_SHARE = 0.25
# It grows in coarse steps, so that a small change in the free memory seldom changes it.
CONTEXT_STEP = 4096
POOL_CONTEXTS = 4
MIN_POOL = 16384
MAX_EXTRA_POOL = 32768
# A larger KV pool and the prompt cache are optional, so each takes only this share of the spare memory.
SPARE_SHARE = 0.33


@dataclass(frozen=True)
class FittedSpec:
    spec: pb.ModelSpec
    estimate: Estimate


@dataclass(frozen=True)
class MemoryFitter:
    spec: pb.ModelSpec
    shape: Shape | None
    weights_bytes: int
    context_is_default: bool
    max_context: int = 0
    parallel_is_default: bool = False

    @classmethod
    def of(cls, model: Model) -> Self:
        shape, size = shape_of(model), weights_bytes(model)
        parallel_is_default = model.sources.get("parallel") == DEFAULT
        return cls(model.spec, shape, size, model.context_is_default, model.max_context, parallel_is_default)

    def minimal(self, capacity_bytes: int) -> FittedSpec:
        """The model with a pool of one context, and a default context halved until it fits."""
        fitted = self._with(self.spec.llama.context_size, self.spec.llama.kv_pool)
        while self.context_is_default and fitted.estimate.total_bytes > capacity_bytes * (1 - HEADROOM):
            context = fitted.spec.llama.context_size
            least = MIN_DEFAULT_CONTEXT if context > MIN_DEFAULT_CONTEXT else MIN_CONTEXT
            smaller = self._with(max(least, context // 2), self.spec.llama.kv_pool)
            if context <= MIN_CONTEXT or smaller.estimate.total_bytes >= fitted.estimate.total_bytes:
                break
            fitted = smaller
        return fitted

    def with_affordable_parallel(self, memory_bytes: int) -> Self:
        """Lower a default `parallel` where each sequence takes much of the memory."""
        if self.shape is None or not self.parallel_is_default:
            return self
        spec, costs = deepcopy(self.spec), self.shape.cache_costs(self.spec.llama)
        spec.parallel = affordable_parallel(
            spec.parallel, costs.sequence_bytes, self.weights_bytes, memory_bytes
        )
        return replace(self, spec=spec)

    def with_larger_context(self, minimal: FittedSpec, free_bytes: int, freeing_bytes: int = 0) -> FittedSpec:
        """Grow a default context into its share of the free memory.

        Memory that is about to be freed counts towards the share, so that a reload keeps its context.
        """
        context, pool = minimal.spec.llama.context_size, self.spec.llama.kv_pool
        if not self.context_is_default or self.shape is None or context >= self.max_context:
            return minimal
        share = self._with(0, pool).estimate.total_bytes + (free_bytes + freeing_bytes) * CONTEXT_SHARE
        limit = min(share, free_bytes * (1 - HEADROOM))
        sizes = range(context // CONTEXT_STEP * CONTEXT_STEP, self.max_context + CONTEXT_STEP, CONTEXT_STEP)

        def sized(size: int) -> FittedSpec:
            return self._with(max(context, min(size, self.max_context)), pool)

        fitting = bisect_left(sizes, True, key=lambda size: sized(size).estimate.total_bytes > limit)
        return sized(sizes[fitting - 1]) if fitting else minimal

    def with_larger_pool(self, minimal: FittedSpec, free_bytes: int) -> FittedSpec:
        """Grow an unset pool to several contexts, as far as the free memory allows."""
        llama = minimal.spec.llama
        if (
            self.shape is None
            or self.shape.is_encoder
            or llama.kv_pool
            or llama.embeddings
            or llama.reranking
            # Such a model's pool holds too few chats to use more, and the others wait in RAM.
            or is_costly(self.shape.cache_costs(llama).sequence_bytes)
        ):
            return minimal
        context = llama.context_size
        pool = max(MIN_POOL, min(POOL_CONTEXTS * context, context + MAX_EXTRA_POOL))
        if per_token := self.shape.kv_bytes_per_token(llama):
            spare = max(0, free_bytes - minimal.estimate.total_bytes) * SPARE_SHARE
            pool = min(pool, context + int(spare / per_token))
            if self.context_is_default:
                pool = min(pool, int(free_bytes * CONTEXT_SHARE / per_token))
        return self._with(context, max(context, pool // POOL_STEP * POOL_STEP))

    def ceiling(self, minimal: FittedSpec, gpu_free_bytes: int) -> FittedSpec:
        """The context and pool to ask of GPUs: their share of the free memory, whatever the weights take.

        The worker's dry run then decides how much of them it can keep.
        """
        unlimited = 1 << 60
        fitted = self.with_larger_context(minimal, unlimited, gpu_free_bytes - unlimited)
        widest = self.with_larger_pool(fitted, unlimited).spec.llama
        if widest.kv_pool == self.spec.llama.kv_pool:
            return fitted
        limit = self._with(0, 0).estimate.total_bytes + gpu_free_bytes * CONTEXT_SHARE
        context = widest.context_size
        pools = range(widest.kv_pool, context, -POOL_STEP)
        index = bisect_left(
            pools, True, key=lambda pool: self._with(context, pool).estimate.total_bytes <= limit
        )
        return self._with(context, pools[index] if index < len(pools) else context)

    def _with(self, context: int, pool: int) -> FittedSpec:
        spec = pb.ModelSpec()
        spec.CopyFrom(self.spec)
        if self.shape:
            spec.llama.context_size, spec.llama.kv_pool = context, pool
        return FittedSpec(spec, estimate(self.shape, self.weights_bytes, spec))
