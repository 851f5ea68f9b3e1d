from hypothesis import given
from hypothesis import strategies as st

from gateway.fleet.memory.eviction import Resident, plan_eviction


def residents(*rows):
    """Each row is a model, its size and its status; the least recently used comes first."""
    return [Resident(index, *row, last_used_at=index) for index, row in enumerate(rows)]


def victims(need, free, max_models, *rows):
    return [each.model for each in plan_eviction("new", need, free, max_models, residents(*rows)).victims]


def test_the_least_recently_used_goes_first():
    assert victims(5, 2, 0, ("old", 3, "idle"), ("recent", 3, "idle")) == ["old"]


def test_a_small_model_is_spared_when_a_large_one_must_go_anyway():
    assert victims(9, 0, 0, ("small", 1, "idle"), ("large", 9, "idle")) == ["large"]


def test_one_that_is_stopping_spares_an_idle_one_and_that_a_busy_one():
    rows = ("busy", 5, "busy"), ("idle", 5, "idle"), ("stopping", 5, "stopping")
    assert victims(5, 0, 0, *rows) == ["stopping"]
    assert victims(10, 0, 0, *rows) == ["stopping", "idle"]


def test_replicas_count_as_one_model():
    assert victims(1, 9, 2, ("a", 1, "idle"), ("a", 1, "idle")) == []
    assert victims(1, 9, 1, ("a", 1, "idle"), ("a", 1, "idle"), ("new", 1, "idle")) == ["a", "a"]


def test_a_shortage_is_named():
    pinned = residents(("kept", 5, "pinned"))
    assert plan_eviction("new", 6, 5, 0, pinned).shortage == "memory"
    assert plan_eviction("new", 1, 5, 1, pinned).shortage == "max_models"


ROWS = st.tuples(
    st.sampled_from("abcd"), st.integers(0, 9), st.sampled_from(["stopping", "idle", "busy", "pinned"])
)


@given(st.integers(0, 30), st.integers(0, 9), st.integers(0, 3), st.lists(ROWS, max_size=6))
def test_the_victims_free_enough_and_none_is_needless(need, free, max_models, rows):
    everyone = residents(*rows)

    def fits_without(gone):
        models = {each.model for each in everyone if each not in gone}
        return need <= free + sum(each.size_bytes for each in gone) and not 0 < max_models <= len(models)

    plan = plan_eviction("new", need, free, max_models, everyone)
    chosen = set(plan.victims)
    assert bool(plan.shortage) != fits_without({each for each in everyone if each.status != "pinned"})
    assert plan.shortage or fits_without(chosen)
    assert not any(each.status == "pinned" or fits_without(chosen - {each}) for each in chosen)
    if fits_without({each for each in everyone if each.status in ("stopping", "idle")}):
        assert not any(each.status == "busy" for each in chosen)
