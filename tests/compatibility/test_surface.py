"""Whatever a release offered is still offered."""

import pytest

from tests.compatibility import surface
from tests.compatibility.stored import RELEASES


def test_no_release_has_lost_any_of_its_surface(tmp_path):
    current = surface.describe(tmp_path)
    assert RELEASES
    broken = [
        f"{release.name}: {line}"
        for release in RELEASES
        for line in surface.breaks((release / "surface.txt").read_text().splitlines(), current)
    ]
    if broken:
        pytest.fail("\n".join(broken), pytrace=False)


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        (["chat: has n", "chat: requires model"], []),
        (["chat: has n", "chat: requires model", "chat: has seed", "draw: requires prompt"], []),
        (["chat: has n"], []),
        (["chat: has count", "chat: requires model"], ["gone or changed: chat: has n"]),
        (["chat: has n", "chat: requires n"], ["newly demanded: chat: requires n"]),
    ],
    ids=["unchanged", "added", "no longer required", "renamed", "newly required"],
)
def test_only_a_loss_or_a_new_demand_is_a_break(current, expected):
    assert surface.breaks(["chat: has n", "chat: requires model"], current) == expected
