"""What a test needs besides Python, and the markers that follow from it.

Code that uses such a thing calls `claim()` on its `Need`. Every test whose own code or fixtures lead to that
call gets the need's marker when it is collected, and a test that gets there without the marker fails.
"""

import inspect
from dataclasses import dataclass
from functools import cache
from types import CodeType

import pytest

# The markers of the test that is running. Outside pytest it is None, and everything is allowed.
granted = None


@dataclass(frozen=True)
class Need:
    marker: str
    what: str

    def claim(self):
        if granted is not None and self.marker not in granted:
            pytest.fail(
                f"This needs {self.what}, which only a test with the marker `{self.marker}` may use. "
                f"Add @pytest.mark.{self.marker} to the test, and do not use it while a module is imported."
            )


MODEL = Need("model", "real weights")
DOWNLOAD = Need("download", "a download from the package index")
COMPILER = Need("compiler", "a C or C++ compiler")
BROWSER = Need("browser", "Chromium")
CLUSTER = Need("cluster", "a Ray cluster")
ALL = (MODEL, DOWNLOAD, COMPILER, BROWSER, CLUSTER)


def by_argument(helper):
    """Marks a helper whose needs depend on its arguments. Tests that pass such arguments mark themselves."""
    helper.needs_by_argument = True
    return helper


@cache
def reached_from(function):
    """The needs, functions and classes that a function names, directly or through other code under tests/."""
    seen, waiting = set(), [function]
    while waiting:
        if _is_ours(each := waiting.pop()) and each not in seen:
            seen.add(each)
            waiting += _named_by(each)
    return seen


def _is_ours(thing):
    is_code = callable(thing) and (inspect.isclass(thing) or inspect.isfunction(inspect.unwrap(thing)))
    return isinstance(thing, Need) or (is_code and thing.__module__.startswith("tests."))


def _named_by(thing):
    if isinstance(thing, Need) or hasattr(thing, "needs_by_argument"):
        return []
    if inspect.isclass(thing):
        return [*thing.__bases__, *vars(thing).values()]
    # Hypothesis keeps the test that it decorates here.
    function = inspect.unwrap(thing.hypothesis.inner_test if hasattr(thing, "hypothesis") else thing)
    names = _names_in(function.__code__)
    found = [function.__globals__.get(name) for name in names]
    modules = [each for each in found if inspect.ismodule(each) and each.__name__.startswith("tests.")]
    return found + [vars(module).get(name) for module in modules for name in names]


def _names_in(code):
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))
