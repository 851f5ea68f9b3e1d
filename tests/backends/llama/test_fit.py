"""The fit as a pure function, with arithmetic in place of the dry run."""

from dataclasses import dataclass, replace
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.errors import WorkerError
from backends.llama.device import Device
from backends.llama.fit import MARGIN_BYTES, TOKEN_STEP, Network, companion_bytes, fit, without_gpu
from backends.protocol import worker_pb2 as pb

MIB, GIB = 1 << 20, 1 << 30
UNSET = {"context_size": 65536, "kv_pool": 98304, "fit_context": True, "fit_kv_pool": True}


@dataclass
class Sizes:
    """With the defaults, every layer takes 1 GiB and the cache takes nothing."""

    layers: int = 33
    dense: int = GIB
    output: int = GIB
    experts: int = 0
    token: int = 0
    compute: int = 0

    def __call__(self, plan):
        needed, layer = {}, self.layers - plan.gpu_layers
        assert sum(count for _, count in plan.split) == plan.gpu_layers
        for name, count in plan.split:
            needed[name] = self.compute + sum(self._layer(plan, n) for n in range(layer, layer + count))
            layer += count
        return needed

    def _layer(self, plan, number):
        if number == self.layers - 1:
            return self.output
        return self.dense + self.token * plan.kv_pool + self.experts * (number >= plan.n_cpu_moe)


# 4 GiB of dense weights, 12 GiB of experts, and 1 GiB of cache for each 8,192 tokens.
MOE = Sizes(dense=128 * MIB, output=0, experts=384 * MIB, token=4096)


def fitted(*free_gib, sizes=None, measure=None, options=None, **llama):
    sizes, spec = sizes or Sizes(), pb.ModelSpec(llama=llama, options=options)
    gpus = [Device(f"GPU{n}", "", True, int(gib * GIB), 80 * GIB) for n, gib in enumerate(free_gib)]
    if not gpus:
        return without_gpu(spec.llama, "no driver", "Fix")
    network = Network(sizes.layers, bool(sizes.experts), companion_bytes(spec.llama))
    return fit(spec, network, gpus, measure or sizes)


def outcome(result):
    plan = result.plan
    return plan.kv_pool, plan.context_size, plan.n_cpu_moe, plan.gpu_layers


@pytest.mark.parametrize(
    ("room_gib", "expected", "keys"),
    [
        (28, (98304, 65536, 0, 33), ""),
        (26, (81920, 65536, 0, 33), "kv_pool"),
        (22, (49152, 49152, 0, 33), "kv_pool context_size"),
        (17, (32768, 32768, 8, 33), "kv_pool context_size n_cpu_moe"),
        (6, (16384, 16384, 32, 33), "kv_pool context_size n_cpu_moe"),
        (2.5, (8192, 8192, 32, 17), "kv_pool context_size n_cpu_moe gpu_layers"),
        # On the CPU alone, a shorter context would gain nothing.
        (-0.1, (98304, 65536, 0, 0), "gpu_layers"),
    ],
)
def test_things_are_given_up_in_order(room_gib, expected, keys):
    result = fitted(room_gib + 0.5, sizes=MOE, **UNSET)
    assert outcome(result) == expected
    assert [each.key for each in result.given_up] == keys.split()


def test_the_reason_says_what_was_given_up_and_why():
    assert fitted(17.5, sizes=MOE, **UNSET).reason == (
        "too little memory: GPU0 has 17920 MiB free, so the KV pool is 32768 tokens, not 98304; "
        "the context is 32768 tokens, not 65536; the experts of 8 of 32 layers are in RAM"
    )


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"fit_context": False}, (65536, 65536, 19, 33)),
        ({"fit_kv_pool": False}, (98304, 65536, 30, 33)),
        ({"n_cpu_moe": 0}, (8192, 8192, 0, 33)),
        ({"n_cpu_moe": 9999}, (98304, 65536, 32, 33)),
    ],
)
def test_what_the_config_sets_is_kept(change, expected):
    assert outcome(fitted(17.5, sizes=MOE, **UNSET | change)) == expected


def test_a_context_that_costs_nothing_is_kept():
    assert outcome(fitted(11, **UNSET)) == (98304, 65536, 0, 10)


@pytest.mark.parametrize(
    ("free_gib", "llama", "layers", "reason", "warns"),
    [
        ([80], {}, 33, "every layer fits", False),
        ([11], {}, 10, "too little memory", False),
        ([11], {"gpu_required": True}, 10, "too little memory", False),
        ([11], {"gpu_layers": 70}, 10, "too little memory", True),
        ([11], {"gpu_layers": 4}, 4, "gpu_layers is 4", False),
        ([1], {}, 0, "too little memory", False),
        ([], {"gpu_layers": -1}, 0, "no driver", True),
    ],
)
def test_as_many_layers_as_fit_are_offloaded(free_gib, llama, layers, reason, warns):
    result = fitted(*free_gib, **llama)
    assert (result.plan.gpu_layers, reason in result.reason, bool(result.remedy)) == (layers, True, warns)


@pytest.mark.parametrize(("free_gib", "llama"), [([], {}), ([1], {}), ([11], {"gpu_layers": 70})])
def test_gpu_required_refuses(free_gib, llama):
    with pytest.raises(WorkerError, match="gpu_required"):
        fitted(*free_gib, gpu_required=True, **llama)


@pytest.mark.parametrize(
    ("free_gib", "llama", "split"),
    [
        ([0.4, 23], {}, {"GPU1": 22}),
        ([0.9, 23], {}, {"GPU1": 22}),
        ([23, 0.9], {}, {"GPU0": 22}),
        ([8, 0.1, 24], {}, {"GPU0": 7, "GPU2": 23}),
        ([20.5, 40.5], {}, {"GPU0": 11, "GPU1": 22}),
        ([80, 11], {"main_gpu": 1}, {"GPU1": 10}),
        ([80, 80], {"options": {"split_mode": "none"}}, {"GPU0": 33}),
        ([80, 80], {"tensor_split": [2, 1]}, {"GPU0": 22, "GPU1": 11}),
        ([80, 80], {"tensor_split": [0, 1]}, {"GPU1": 33}),
        ([80, 5], {"tensor_split": [1, 1]}, {"GPU0": 5, "GPU1": 4}),
    ],
)
def test_each_card_is_filled_by_its_own_memory(free_gib, llama, split):
    assert dict(fitted(*free_gib, **llama).plan.split) == split


def test_a_main_gpu_that_is_not_there_is_refused():
    with pytest.raises(WorkerError, match="main_gpu is 2, but 0 is GPU0, 1 is GPU1"):
        fitted(8, 8, main_gpu=2)


@pytest.mark.parametrize("key", ["mmproj", "draft_model"])
def test_room_is_left_for_what_follows_the_model_onto_the_gpu(key, tmp_path):
    with (tmp_path / "other.gguf").open("wb") as file:
        file.truncate(2 * GIB)

    def placed(*free_gib, **llama):
        result = fitted(*free_gib, **{key: file.name}, **llama)
        return result.main_device, dict(result.plan.split)

    assert placed(11) == ("GPU0", {"GPU0": fitted(11).plan.gpu_layers - 2})
    assert placed(6, 11) == ("GPU1", {"GPU0": 5, "GPU1": 8})
    assert placed(11, 6, main_gpu=1) == ("GPU1", {"GPU1": 3})
    assert placed(2) == ("", {"GPU0": 1})


@pytest.mark.parametrize(("free_gib", "most"), [([40], 1), ([17], 8), ([3], 10), ([7, 11], 40), ([2, 3], 50)])
def test_few_dry_runs_are_needed(free_gib, most):
    plans = []
    fitted(*free_gib, sizes=MOE, measure=lambda plan: plans.append(plan) or MOE(plan), **UNSET)
    assert len(plans) <= most


def fits_somehow(plan, sizes, free_gib):
    for counts in product(range(plan.gpu_layers + 1), repeat=len(free_gib)):
        if sum(counts) == plan.gpu_layers:
            split = tuple((f"GPU{n}", count) for n, count in enumerate(counts) if count)
            if holds(replace(plan, split=split), sizes, free_gib):
                return True
    return False


def holds(plan, sizes, free_gib):
    return all(
        size <= int(free_gib[int(name[3:])] * GIB) - MARGIN_BYTES for name, size in sizes(plan).items()
    )


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.builds(
        Sizes,
        layers=st.integers(2, 9),
        dense=st.integers(MIB, GIB),
        output=st.integers(MIB, GIB),
        experts=st.sampled_from([0, 100 * MIB, 2 * GIB]),
        token=st.integers(1, 16384),
        compute=st.integers(0, GIB),
    ),
    st.lists(st.floats(0, 12), min_size=1, max_size=3),
    st.booleans(),
    st.booleans(),
)
def test_a_plan_fits_keeps_the_order_and_gives_up_no_more_than_it_must(sizes, free_gib, context, pool):
    plan = fitted(*free_gib, sizes=sizes, **UNSET | {"fit_context": context, "fit_kv_pool": pool}).plan
    assert holds(plan, sizes, free_gib)
    if not plan.gpu_layers:
        return
    assert pool or plan.kv_pool == 98304
    assert (pool and context) or plan.context_size == 65536
    all_experts = sizes.layers - 1 if sizes.experts else 0
    if plan.gpu_layers < sizes.layers:
        if plan.gpu_layers > 1:
            assert plan.n_cpu_moe == all_experts
            assert not (pool and context) or plan.context_size == 8192
        better = replace(plan, gpu_layers=plan.gpu_layers + 1)
    elif plan.context_size < 32768 or (plan.context_size < 65536 and not plan.n_cpu_moe):
        assert plan.context_size >= 32768 or plan.n_cpu_moe == all_experts
        better = replace(plan, kv_pool=plan.kv_pool + TOKEN_STEP)
    elif plan.n_cpu_moe:
        assert not pool or plan.kv_pool == (32768 if context else 65536)
        better = replace(plan, n_cpu_moe=plan.n_cpu_moe - 1)
    elif plan.kv_pool < 98304:
        better = replace(plan, kv_pool=plan.kv_pool + TOKEN_STEP)
    else:
        return
    assert not fits_somehow(better, sizes, free_gib)
