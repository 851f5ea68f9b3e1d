"""Decides which model a name belongs to, among those that list it in `aliases`."""

from collections.abc import Mapping, Sequence

from gateway import patterns


def is_pattern(alias: str) -> bool:
    return "*" in alias or "?" in alias


def owner(name: str, aliases: Mapping[str, Sequence[str]], *, wildcards: bool = True) -> str | None:
    """An exact alias wins, then the pattern with the most literal characters, then the first name."""
    matches = [
        (is_pattern(alias), alias.count("*") + alias.count("?") - len(alias), model)
        for model, listed in aliases.items()
        for alias in listed
        if (wildcards or not is_pattern(alias)) and patterns.matches(name, alias)
    ]
    return min(matches)[-1] if matches else None
