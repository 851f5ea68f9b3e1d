"""The scheduler of continuous batching: it chooses what each step computes, and records the result.

Sequences join and leave the batch between any two steps. `schedule` cuts long prompts into chunks (chunked
prefill), and `allocate` preempts a sequence when the KV cache is full.
"""

import time
from dataclasses import dataclass
from functools import partial

from backends.llama.cache.pool import Slot
from backends.llama.cache.prefix_cache import PrefixCache, PrefixSearch
from backends.llama.costs import StepCosts
from backends.llama.engine import turn_prefill
from backends.llama.engine.adapters import AdapterRotation
from backends.llama.engine.admission import Admission
from backends.llama.engine.batch import Batch, Chunk, Output
from backends.llama.engine.counters import Counters
from backends.llama.engine.long_prefill import LongPrefill
from backends.llama.engine.planner import TILE, Budget, Demand, chunk_size, gpu_chunk_size, plan_step
from backends.llama.engine.sequence import Sequence
from backends.llama.engine.speculator import Speculator
from backends.llama.tokens import pack

# Smaller requests may pass one that waits for KV cells, until it has waited this long.
OVERTAKE_S = 2.0


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    # The most tokens, and the most rows of logits, in one step.
    max_batch_tokens: int
    max_outputs: int
    # The sequence ids that llama.cpp has, and the requests that must be able to run at once.
    n_seq_max: int
    parallel: int
    uses_gpu: bool = False


class Scheduler:
    """Only the engine's thread may use it."""

    def __init__(
        self,
        config: SchedulerConfig,
        cache: PrefixCache,
        costs: StepCosts,
        counters: Counters,
        speculator: Speculator | None,
        long_prefill: LongPrefill | None,
    ) -> None:
        self.waiting: list[Sequence] = []
        # In the order of their admission.
        self.running: dict[Sequence, Slot] = {}
        self._config = config
        self._cache = cache
        self._pool = cache.pool
        self._costs = costs
        self._counters = counters
        self._speculator = speculator
        self._long_prefill = long_prefill
        self._admission = Admission(cache, self.running, config.n_seq_max, config.parallel)
        self._rotation = AdapterRotation()
        self._step = 0

    @property
    def awaits_disk(self) -> bool:
        return any(sequence.search.read is not None for sequence in self.waiting)

    def schedule(self) -> Batch | None:
        """Drop aborted requests, admit waiting ones and plan the next batch. None if no sequence can move."""
        self.waiting = [sequence for sequence in self.waiting if not sequence.job.is_over]
        for sequence in [sequence for sequence in self.running if sequence.job.is_over]:
            self.free(sequence)
        if self.waiting:
            self._admit()
        self._step += 1
        # A sequence whose client has stopped reading keeps its slot, and is left out of the batch.
        active = [pair for pair in self.running.items() if not pair[0].job.call.congested]
        if not active:
            return None
        lora = self._rotation.choose((sequence.job.lora for sequence, _ in active), time.perf_counter())
        return self._plan([pair for pair in active if pair[0].job.lora == lora])

    def allocate(self, batch: Batch) -> bool:
        """Free KV cells for the batch, and fill its spare capacity with drafts and with next turns.

        If the running sequences alone fill the KV cache, one is preempted. It then returns false, and the
        batch must be planned again.
        """
        image_cells = sum(len(chunk.tokens) for chunk in batch.images) if batch.images else 0
        if not self._pool.ensure_free(image_cells + batch.size):
            if not self._preempt_congested():
                self._preempt(max(reversed(self.running), key=lambda sequence: sequence.job.arrived_at))
            return False
        chunks = batch.chunks
        if self._speculator and chunks and all(chunk.decoding and chunk.samples for chunk in chunks):
            self._add_drafts(self._speculator, batch, image_cells)
        if batch.size >= TILE and batch.lora is None:
            most = min(int(batch.size * turn_prefill.MAX_SHARE), self._config.max_batch_tokens - batch.size)
            batch.next_turns = turn_prefill.pending_slots(
                self._pool, most, reserved_cells=image_cells + batch.size
            )
        return True

    def update_from_output(self, batch: Batch, output: Output) -> None:
        """Record what the model runner computed, send the new text, and free finished sequences."""
        chunks, counters = batch.images, self._counters
        counters.interrupted += output.was_interrupted
        if output.decode_s is not None:
            chunks = chunks + batch.chunks
            self._costs.observe(batch.size, batch.depth, output.decode_s)
            counters.decode_s += output.decode_s
            counters.computed_tokens += batch.size
            self.update_next_turns(batch.next_turns)
        for chunk in chunks:
            if chunk not in output.errors:
                try:
                    self._update(chunk, output)
                except Exception as error:
                    output.errors[chunk] = error
        for chunk, failure in output.errors.items():
            # Its cells are in doubt, so none are cached. The next `schedule` drops the job's other sequences.
            chunk.sequence.job.fail(failure)
            self.free(chunk.sequence, keep=False)

    def schedule_next_turns(self) -> list[Slot]:
        """The slots whose next turns an idle engine should prefill in one step."""
        return turn_prefill.pending_slots(self._pool, min(TILE, self._config.max_batch_tokens))

    def update_next_turns(self, slots: list[Slot]) -> None:
        for slot in slots:
            self._pool.extend(slot, slot.next_turn)
            self._counters.ahead_tokens += len(slot.next_turn)
            slot.next_turn, slot.ahead_tokens = pack(), len(slot.next_turn)

    def free(self, sequence: Sequence, *, keep: bool = True) -> None:
        """Stop running a sequence. With `keep`, its cells stay in the prefix cache until they are evicted."""
        self._admission.forget(sequence)
        slot = self.running.pop(sequence)
        if self._speculator and sequence.has_ended:
            self._speculator.remember(sequence)
        if keep:
            self._cache.release(slot)
        else:
            self._pool.drop(slot)

    def _admit(self) -> None:
        admission = self._admission
        free_cells: int | None = None
        for sequence in list(self.waiting):
            if not admission.is_ready(sequence):
                continue
            if admission.is_full and not self._preempt_congested():
                return
            free_cells = admission.free_cells() if free_cells is None else free_cells
            fits = admission.try_start(sequence, free_cells)
            while not fits and self._preempt_congested():
                fits = admission.try_start(sequence, free_cells := admission.free_cells())
            if sequence in self.running:
                self.waiting.remove(sequence)
                free_cells = None
            elif not fits and time.perf_counter() > sequence.job.arrived_at + OVERTAKE_S:
                return

    def _preempt_congested(self) -> bool:
        """Preempt a sequence whose client has stopped reading, if there is one. Those go before any other."""
        stuck = next((sequence for sequence in self.running if sequence.job.call.congested), None)
        if stuck:
            self._preempt(stuck)
        return stuck is not None

    def _preempt(self, sequence: Sequence) -> None:
        """It resumes from whatever the prefix cache still holds of it, and recomputes the rest."""
        self.free(sequence)
        sequence.search = PrefixSearch()
        self.waiting.insert(0, sequence)
        self._counters.parked += 1

    def _plan(self, active: list[tuple[Sequence, Slot]]) -> Batch | None:
        stops = self._pool.needs_checkpoints and self._cache.reuse
        demands = [sequence.demand(slot, stops) for sequence, slot in active]
        counts, is_interruptible = self._share_tokens(active, demands)
        chunks: list[Chunk] = []
        images: list[Chunk] = []
        size = attended = 0
        for (sequence, slot), demand, count in zip(active, demands, counts, strict=True):
            if not count:
                continue
            start, length = len(slot.tokens), len(sequence.tokens)
            if is_image := sequence.tokens[start] < 0:
                count = len(sequence.job.layout.image_chunks[start].pseudo_tokens)
            else:
                if len(active) == 1 and TILE <= count == length - start and sequence.may_be_repeated:
                    # A repeat of this request would compute only the last token. Computing it alone now too
                    # gives the same logits, since llama.cpp rounds differently inside a whole tile.
                    count -= 1
                size += count
                attended += count * start
            tokens = sequence.tokens[start : start + count]
            chunk = Chunk(
                sequence, slot, tokens, demand.decoding, demand.prompt_logprobs, start + count == length
            )
            (images if is_image else chunks).append(chunk)
        if not (chunks or images):
            return None
        return Batch(chunks, images, size, attended // (size or 1), is_interruptible)

    def _share_tokens(
        self, active: list[tuple[Sequence, Slot]], demands: list[Demand]
    ) -> tuple[list[int], bool]:
        """Return the number of tokens for each sequence, and whether this is a long prefill step."""
        prefill_tokens = limit = self._config.max_batch_tokens
        decodes = sum(demand.decoding for demand in demands)
        # Sequences that wait for their adapters' turn need short steps as much as those in the batch do.
        streams = max(decodes, self._rotation.others_wait)
        self._cache.streams_are_live = streams > 0
        if decodes < len(demands):
            seconds = partial(self._costs.seconds, depth=max(len(slot.tokens) for _, slot in active))
            choose = gpu_chunk_size if self._config.uses_gpu else chunk_size
            prefill_tokens = choose(seconds, streams, limit)
            pending = min(demands[0].tokens, demands[0].distance)
            is_long = (
                len(demands) == 1 and not streams and pending > 1.5 * TILE and not demands[0].prompt_logprobs
            )
            if is_long and self._long_prefill and (count := self._long_prefill.size(pending, limit, seconds)):
                return [count], count > prefill_tokens
        return plan_step(demands, Budget(limit, self._config.max_outputs, prefill_tokens), self._step), False

    def _add_drafts(self, speculator: Speculator, batch: Batch, image_cells: int) -> None:
        config, chunks = self._config, batch.chunks
        spare = min(config.max_batch_tokens - batch.size, config.max_outputs - len(chunks))
        drafts = speculator.propose(chunks, batch.size, batch.depth, spare)
        drafted = sum(map(len, drafts))
        if drafted and self._pool.ensure_free(image_cells + batch.size + drafted):
            batch.size += drafted
            for chunk, draft in zip(chunks, drafts, strict=True):
                chunk.draft = draft

    def _update(self, chunk: Chunk, output: Output) -> None:
        sequence, slot = chunk.sequence, chunk.slot
        self._pool.extend(slot, chunk.tokens)
        if not chunk.decoding:
            self._admission.note_prefill(sequence, slot)
        if not chunk.samples:
            return
        if chunk.draft:
            self._accept_draft(chunk, output.accepted[chunk])
        if not sequence.job.is_over:
            sequence.flush()
        if sequence.is_done:
            if not self._pool.needs_checkpoints:
                slot.next_turn = turn_prefill.next_turn_start(sequence, slot)
            self.free(sequence)

    def _accept_draft(self, chunk: Chunk, accepted: int) -> None:
        if accepted:
            self._pool.extend(chunk.slot, pack(chunk.draft[:accepted]))
        assert self._speculator
        self._speculator.observe(len(chunk.draft), accepted)
        for totals in (chunk.sequence.job.receipt, self._counters):
            totals.drafted_tokens += len(chunk.draft)
            totals.accepted_draft_tokens += accepted
