import pytest

from backends.llama.costs import StepCosts


@pytest.fixture
def free_drafts(monkeypatch):
    """Every step costs the same, as on a GPU, so that drafting does not hang on this machine's timings."""
    monkeypatch.setattr(StepCosts, "seconds", lambda _, tokens, depth: 1.0)
