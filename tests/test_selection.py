"""The markers that decide what `make test-quick` runs, on a small suite in a pytest of its own."""

import re
import subprocess
import sys

import pytest

from scripts.project import ROOT

pytestmark = pytest.mark.slow

SUITE = """
import pytest
from hypothesis import given, strategies
from tests.support import needs, weights
from tests.support.native_faults import compile_library
from tests.support.server import Server, ServerFolder

class Library:
    def build(self): return compile_library

@needs.by_argument
def hidden(): weights.pulled("smollm2")

@pytest.fixture
def path(): return lambda: weights.pulled("smollm2")

@pytest.fixture
def model(path): pass

def test_pure(tmp_path): ServerFolder(tmp_path)
def test_weights_through_fixtures(model): pass
def test_compiler_through_a_class(): Library()
def test_server(tmp_path): Server(tmp_path)
def test_unmarked(): hidden()

@given(strategies.none())
def test_property(nothing): needs.BROWSER.claim()

@pytest.mark.quick
def test_cheap_server(tmp_path): Server(tmp_path)

@pytest.fixture(autouse=True)
def report(request):
    yield
    print("MARKED", request.node.name, *sorted(each.name for each in request.node.iter_markers()))
"""


def test_markers_follow_from_use_and_an_unmarked_use_fails(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "test_suite.py").write_text(SUITE)
    (tmp_path / "pytest.ini").write_text(f"[pytest]\npythonpath = {ROOT}\n")
    options = ["--import-mode=importlib", "--disable-plugin-autoload", "-pxdist", "-ptests.support.selection"]
    command = [sys.executable, "-P", "-m", "pytest", "-s", *options]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240).stdout

    assert dict(re.findall(r"MARKED test_(\w+) (.*)", output)) == {
        "pure": "quick",
        "weights_through_fixtures": "model slow",
        "compiler_through_a_class": "compiler",
        "server": "slow",
        "unmarked": "quick",
        "property": "browser",
        "cheap_server": "quick",
    }, output
    assert "1 failed, 6 passed" in output
    assert "This needs real weights, which only a test with the marker `model` may use" in output
