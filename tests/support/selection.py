"""The pytest plugin that marks the tests, and deals them out to parallel workers."""

import gc
from collections import defaultdict

import pytest

from gateway import machine
from tests.support import needs
from tests.support.server import Server, llamayard

# Each start of a server or of the command costs about a second, so the quick tests share this one server.
QUICK_SERVER = "dialects"


def pytest_configure(config):
    for need in needs.ALL:
        config.addinivalue_line("markers", f"{need.marker}: needs {need.what}")
    config.addinivalue_line("markers", "slow: starts a server or the command, or takes seconds")
    config.addinivalue_line("markers", "quick: is run by `make test-quick`")
    needs.granted = set()
    # Imports make many objects and little garbage; collecting as often as usual only slows the start.
    gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


def pytest_xdist_auto_num_workers(config):
    cores = machine.cpu_threads()
    # The slow tests often wait for a timeout. More spare workers than one would eat into their deadlines.
    return cores if config.option.markexpr == "quick" else cores + 1


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        for marker in _derived_markers(item):
            item.add_marker(marker)
    if hasattr(config, "workerinput"):
        items[:] = _in_groups(items)


def pytest_runtest_protocol(item):
    needs.granted = _markers(item)


def _markers(item):
    return {marker.name for marker in item.iter_markers()}


def _fixtures(item):
    """The definitions that a test uses. One that asks for its own name uses the one that it overrides."""
    for name, definitions in item._fixtureinfo.name2fixturedefs.items():
        for definition in reversed(definitions):
            yield definition
            if name not in definition.argnames:
                break


def _derived_markers(item):
    code = [item.function, *(each.func for each in _fixtures(item) if each.argname != QUICK_SERVER)]
    reached, written = set().union(*map(needs.reached_from, code)), _markers(item)
    derived = {need.marker for need in needs.ALL if need in reached or need.marker in written}
    if "slow" in written or (reached & {Server, llamayard} and "quick" not in written):
        derived.add("slow")
    if derived and "quick" in written:
        raise pytest.UsageError(f"{item.nodeid} is marked `quick`, but is also {sorted(derived)}")
    return (derived or {"quick"}) - written


def _in_groups(items):
    """One worker runs a whole file, and all files that share a server, so that each server starts once."""
    shared = {
        item.path: f"{each.func.__module__}.{each.argname}"
        for item in items
        for each in _fixtures(item)
        if each.scope in ("package", "session") and Server in needs.reached_from(each.func)
    }
    groups = defaultdict(list)
    for item in items:
        name = shared.get(item.path, item.module.__name__)
        item.add_marker(pytest.mark.xdist_group(name))
        groups[name].append(item)

    def expected_length(group):
        markers = set().union(*map(_markers, group))
        return group[0].path in shared, any(need.marker in markers for need in needs.ALL), "slow" in markers

    # The short groups go last, so that no worker is left alone with a long one.
    return [item for group in sorted(groups.values(), key=expected_length, reverse=True) for item in group]
