import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts import project


def applies(requirement, extras=("",)):
    return not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in extras)


def pins():
    lines = [line for line in project.LOCK.read_text().splitlines() if not line.startswith("#")]
    requirements = filter(applies, map(Requirement, lines))
    return {pin.name: str(pin.specifier).removeprefix("==") for pin in requirements}


def test_the_lock_satisfies_every_requirement_down_the_tree():
    pinned, seen = pins(), set()
    extras = tomllib.loads(project.PYPROJECT.read_text())["project"]["optional-dependencies"]
    todo = list(filter(applies, map(Requirement, project.requirements(extras))))
    while todo:
        name = canonicalize_name((requirement := todo.pop()).name)
        assert name in pinned, f"{requirement} is not locked: run `make lock`"
        assert requirement.specifier.contains(pinned[name], prereleases=True), f"{requirement}: `make lock`"
        if name not in seen and any(metadata.distributions(name=name)):
            seen.add(name)
            needs = map(Requirement, metadata.requires(name) or ())
            todo += [need for need in needs if applies(need, ("", *requirement.extras))]
    assert "h11" in seen


def test_the_lock_names_no_registry():
    assert "://" not in project.LOCK.read_text()


def test_an_unknown_extra_is_named():
    with pytest.raises(SystemExit, match="'video', but the extras are: audio"):
        project.requirements(["video"])
