"""`make lint` checks for cycles between siblings, which misses one through a package's own `__init__.py`."""

import grimp


def test_no_module_imports_a_package_that_imports_it():
    graph = grimp.build_graph("gateway", "backends", cache_dir=None)
    cycles = [
        (package, *chain)
        for package in sorted(graph.modules)
        if graph.find_children(package)
        for imported in graph.find_modules_directly_imported_by(package)
        if (chain := graph.find_shortest_chain(imported, package))
    ]
    assert cycles == []
