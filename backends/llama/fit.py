"""Decides the context, the KV pool, the experts and the layers that the GPUs can hold.

`fit` is a pure function of the settings, the devices and a measure of what a plan needs. The gateway
imports it, so it loads no native code.
"""

import functools
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from backends.errors import WorkerError
from backends.llama.device import Device
from backends.markers import DEFAULT_CONTEXT
from backends.protocol import worker_pb2 as pb

# Left free on each GPU for the driver's own allocations, which a dry run does not see.
MARGIN_BYTES = 512 << 20
# An unset context shrinks to the first before experts leave the GPU, and to the second before layers do.
LONG_CONTEXT, SHORT_CONTEXT = 32768, 8192
TOKEN_STEP = 1024
# The value of `devices` that keeps llama.cpp off every GPU.
NO_DEVICE = "none"
_MORE_MEMORY = "Free some GPU memory, lower context_size or kv_pool, or use a smaller quantisation"


@dataclass(frozen=True, slots=True)
class Network:
    # The output counts as a layer.
    layers: int
    has_experts: bool = False
    # The projector and the draft model, which go on one GPU and which a dry run does not see.
    companion_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Plan:
    context_size: int
    kv_pool: int
    # The experts of this many layers, from the first on, stay in RAM.
    n_cpu_moe: int
    # The last layers go to the GPUs.
    gpu_layers: int
    # Each GPU that holds layers, with their number, in the order of the layers.
    split: tuple[tuple[str, int], ...] = ()

    def apply(self, spec: pb.ModelSpec) -> pb.ModelSpec:
        planned = pb.ModelSpec()
        planned.CopyFrom(spec)
        llama = planned.llama
        if (self.context_size, self.kv_pool) != _sizes(llama):
            llama.context_size, llama.kv_pool = self.context_size, self.kv_pool
        llama.n_cpu_moe = self.n_cpu_moe
        llama.devices[:] = [name for name, _ in self.split] or [NO_DEVICE]
        llama.tensor_split[:] = [layers for _, layers in self.split]
        return planned


# The bytes that a plan takes on each device, by the device's name.
Measure = Callable[[Plan], Mapping[str, int]]


@dataclass(frozen=True, slots=True)
class Fit:
    plan: Plan
    reason: str
    given_up: tuple[pb.GivenUp, ...] = ()
    # The GPU for the projector and the draft model; empty if they stay in RAM.
    main_device: str = ""
    # Set when the config asks for more layers than it gets.
    remedy: str = ""

    def apply(self, spec: pb.ModelSpec) -> pb.ModelSpec:
        planned = self.plan.apply(spec)
        if declines_gpu(spec.llama):
            # As in llama-server, a GPU may still compute the prompts.
            planned.llama.ClearField("devices")
        planned.llama.main_device = self.main_device
        return planned


def companion_bytes(settings: pb.LlamaSpec) -> int:
    return sum(Path(file).stat().st_size for file in (settings.mmproj, settings.draft_model) if file)


def declines_gpu(settings: pb.LlamaSpec) -> bool:
    return settings.HasField("gpu_layers") and settings.gpu_layers == 0


def without_gpu(settings: pb.LlamaSpec, cause: str, remedy: str) -> Fit:
    """The context and the pool keep their sizes, since smaller ones would gain nothing."""
    _check_required(settings, cause, remedy)
    return Fit(Plan(*_sizes(settings), 0, 0), cause, remedy=remedy if settings.gpu_layers else "")


def usable(spec: pb.ModelSpec, gpus: Sequence[Device]) -> list[Device]:
    """The GPUs that the config lets the model use."""
    settings = spec.llama
    if gpus and settings.main_gpu >= len(gpus):
        names = ", ".join(f"{index} is {gpu.name}" for index, gpu in enumerate(gpus))
        raise WorkerError(
            "model_load_failed", f"main_gpu is {settings.main_gpu}, but {names}", "Correct or remove main_gpu"
        )
    one_gpu = settings.HasField("main_gpu") and not settings.tensor_split
    if spec.options.get("split_mode", "none" if one_gpu else "layer") == "none":
        return list(gpus[settings.main_gpu : settings.main_gpu + 1])
    return list(gpus)


def fit(spec: pb.ModelSpec, network: Network, gpus: Sequence[Device], measure: Measure) -> Fit:
    """Give up as little as makes the model fit, in the order of `_stages`. `gpus` is not empty."""
    settings, cards = spec.llama, usable(spec, gpus)
    room = {gpu.name: gpu.free_bytes - MARGIN_BYTES for gpu in cards}
    main = gpus[settings.main_gpu].name if settings.HasField("main_gpu") else max(room, key=room.__getitem__)
    if room[main] > network.companion_bytes:
        room[main] -= network.companion_bytes
    else:
        main = ""
    shares = dict(zip(room, settings.tensor_split, strict=False)) if len(cards) > 1 else {}
    splitter = _Splitter(room, shares if any(shares.values()) else {}, functools.cache(measure))
    wanted = wanted_plan(settings, network)
    free = ", ".join(f"{gpu.name} has {gpu.free_bytes >> 20} MiB free" for gpu in cards)
    plan = _search(settings, network, wanted, splitter) if splitter.room else None
    if plan is None:
        on_cpu = without_gpu(settings, f"too little memory: {free}, which holds no layer", _MORE_MEMORY)
        return replace(on_cpu, given_up=(pb.GivenUp(key="gpu_layers", wanted=wanted.gpu_layers, got=0),))
    given_up = tuple(_given_up(wanted, plan))
    if not given_up:
        return Fit(plan, _why_all_fits(settings, plan), main_device=main)
    reason = f"too little memory: {free}, so {_in_words(given_up, network)}"
    if not settings.HasField("gpu_layers") or plan.gpu_layers == wanted.gpu_layers:
        return Fit(plan, reason, given_up, main)
    _check_required(settings, reason, _MORE_MEMORY)
    return Fit(plan, reason, given_up, main, _MORE_MEMORY)


def _sizes(settings: pb.LlamaSpec) -> tuple[int, int]:
    context = settings.context_size or DEFAULT_CONTEXT
    return context, max(context, settings.kv_pool)


def wanted_plan(settings: pb.LlamaSpec, network: Network) -> Plan:
    layers = min(settings.gpu_layers, network.layers) if settings.gpu_layers > 0 else network.layers
    n_cpu_moe = min(settings.n_cpu_moe, network.layers - 1) if network.has_experts else 0
    return Plan(*_sizes(settings), n_cpu_moe, layers)


def _stages(settings: pb.LlamaSpec, network: Network) -> Iterator[Callable[[Plan], list[Plan]]]:
    """Each stage takes a plan, and gives ever smaller ones. What the config sets has no stage.

    The exception is `gpu_layers`, since the model could otherwise not be served at all.
    """

    def pool(plan: Plan) -> list[Plan]:
        return [replace(plan, kv_pool=size) for size in _down(plan.kv_pool, plan.context_size)]

    def context(least: int, plan: Plan) -> list[Plan]:
        return [replace(plan, context_size=size, kv_pool=size) for size in _down(plan.context_size, least)]

    def experts(plan: Plan) -> list[Plan]:
        return [replace(plan, n_cpu_moe=count) for count in range(1, network.layers)]

    def layers(plan: Plan) -> list[Plan]:
        return [replace(plan, gpu_layers=count) for count in range(plan.gpu_layers - 1, 0, -1)]

    # A shorter context frees nothing while the pool keeps its size, or is in RAM.
    fits_pool = settings.fit_kv_pool and not settings.no_kv_offload
    fits_context = settings.fit_context and fits_pool
    if fits_pool:
        yield pool
    if fits_context:
        yield functools.partial(context, LONG_CONTEXT)
    if network.has_experts and not settings.HasField("n_cpu_moe"):
        yield experts
    if fits_context:
        yield functools.partial(context, SHORT_CONTEXT)
    yield layers


def _down(start: int, least: int) -> list[int]:
    steps = range((start - 1) // TOKEN_STEP * TOKEN_STEP, least, -TOKEN_STEP)
    return [*steps, least] if start > least else []


class _Splitter:
    """Shares a plan's layers among the GPUs, by the config's `shares` or else by the `room` of each."""

    def __init__(self, room: Mapping[str, int], shares: Mapping[str, float], measure: Measure) -> None:
        self.room = {name: size for name, size in room.items() if size > 0 or shares.get(name)}
        self._shares, self._measure = shares, measure

    def total_bytes(self, plan: Plan) -> int:
        needed = self._measure(self._in_proportion(plan))
        return sum(needed.get(name, 0) for name in self.room)

    def split(self, plan: Plan) -> Plan:
        even = self._in_proportion(plan)
        if self._shares or len(self.room) == 1 or self._worst(even) <= 0:
            return even
        # Layers differ in size, so each GPU is filled in turn from the last, and the first takes the rest.
        first, *others = self.room
        counts = dict.fromkeys(self.room, 0) | {first: plan.gpu_layers}
        for name in reversed(others):
            moved = self._most_on(name, first, plan, counts)
            counts |= {name: moved, first: counts[first] - moved}
        return _with_counts(plan, counts)

    def excess(self, plan: Plan) -> int:
        """The bytes by which the best split overfills a GPU. Zero or less if the plan fits."""
        plan = self.split(plan)
        worst = self._worst(plan)
        return worst if worst > 0 else sum(self._over(plan, name) for name, _ in plan.split)

    def _most_on(self, name: str, source: str, plan: Plan, counts: dict[str, int]) -> int:
        def over(moved: int) -> int:
            trial = _with_counts(plan, counts | {name: moved, source: counts[source] - moved})
            return self._over(trial, name) if moved else -self.room[name]

        return counts[source] if over(counts[source]) <= 0 else _boundary(0, counts[source], over)

    def _in_proportion(self, plan: Plan) -> Plan:
        """As llama.cpp applies `tensor_split`."""
        shares = self._shares or self.room
        names, ends = list(shares), list(accumulate(shares.values()))
        counts = dict.fromkeys(names, 0)
        # By the room, a layer goes where its middle falls, so that a nearly full first GPU gets none.
        offset = 0 if self._shares else 0.5
        for layer in range(plan.gpu_layers):
            counts[names[bisect_right(ends, (layer + offset) * ends[-1] / plan.gpu_layers)]] += 1
        return _with_counts(plan, counts)

    def _worst(self, plan: Plan) -> int:
        return max(self._over(plan, name) for name, _ in plan.split)

    def _over(self, plan: Plan, name: str) -> int:
        return self._measure(plan).get(name, 0) - self.room[name]


def _with_counts(plan: Plan, counts: Mapping[str, int]) -> Plan:
    return replace(plan, split=tuple((name, count) for name, count in counts.items() if count))


def _search(settings: pb.LlamaSpec, network: Network, plan: Plan, splitter: _Splitter) -> Plan | None:
    if splitter.excess(plan) <= 0:
        return splitter.split(plan)
    for stage in _stages(settings, network):
        plans = [plan, *stage(plan)]
        if splitter.excess(plans[-1]) <= 0:
            return splitter.split(_first_that_fits(plans, splitter))
        # A recurrent model, for one, gains nothing from a shorter context, and so keeps it.
        if splitter.total_bytes(plans[-1]) < splitter.total_bytes(plan):
            plan = plans[-1]
    return None


def _first_that_fits(plans: Sequence[Plan], splitter: _Splitter) -> Plan:
    return plans[_boundary(len(plans) - 1, 0, lambda index: splitter.excess(plans[index]))]


def _boundary(good: int, bad: int, excess: Callable[[int], int]) -> int:
    """The number nearest to `bad` that has no excess.

    A dry run is slow and sizes are almost linear, so this interpolates. Every third guess bisects.
    """
    guesses = 0
    while (span := abs(bad - good)) > 1:
        guesses += 1
        share = excess(good) / (excess(good) - excess(bad)) if guesses % 3 else 0.5
        step = min(max(1, int(span * share)), span - 1)
        guess = good + step if bad > good else good - step
        good, bad = (guess, bad) if excess(guess) <= 0 else (good, guess)
    return good


def _given_up(wanted: Plan, plan: Plan) -> Iterator[pb.GivenUp]:
    for key in ("kv_pool", "context_size", "n_cpu_moe", "gpu_layers"):
        before, after = getattr(wanted, key), getattr(plan, key)
        # A pool of one context shrinks with it, which is not a second loss.
        if before != after and (key != "kv_pool" or wanted.kv_pool > wanted.context_size):
            yield pb.GivenUp(key=key, wanted=before, got=after)


def _in_words(given_up: Sequence[pb.GivenUp], network: Network) -> str:
    words = {
        "kv_pool": "the KV pool is {got} tokens, not {wanted}",
        "context_size": "the context is {got} tokens, not {wanted}",
        "n_cpu_moe": "the experts of {got} of {blocks} layers are in RAM",
        "gpu_layers": "{got} of {layers} layers are on the GPU",
    }
    sizes = {"layers": network.layers, "blocks": network.layers - 1}
    return "; ".join(words[each.key].format(got=each.got, wanted=each.wanted, **sizes) for each in given_up)


def _why_all_fits(settings: pb.LlamaSpec, plan: Plan) -> str:
    is_set = settings.HasField("gpu_layers")
    reason = f"gpu_layers is {settings.gpu_layers}" if is_set else "every layer fits on the GPU"
    if plan.n_cpu_moe:
        reason += f", and n_cpu_moe keeps the experts of {plan.n_cpu_moe} layers in RAM"
    return reason


def _check_required(settings: pb.LlamaSpec, cause: str, remedy: str) -> None:
    if settings.gpu_required:
        raise WorkerError(
            "model_load_failed",
            f"gpu_required is set, but the model cannot have the GPU: {cause}",
            f"{remedy}; or remove gpu_required",
        )
