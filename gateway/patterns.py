"""Wildcards in the names of models, as aliases and the limits of keys write them."""

from fnmatch import fnmatchcase


def matches(name: str, pattern: str) -> bool:
    """Only `*` and `?` are special. A bracket is part of a name, as in `sonnet[1m]`."""
    return fnmatchcase(name, pattern.replace("[", "[[]"))
