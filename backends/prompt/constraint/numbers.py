"""A number's bounds, as a grammar can hold them."""

from typing import Any, Final

# llguidance cannot spell bounds much beyond these, such as those of a whole int64 or float64.
_LARGEST: Final = 2**53 - 1
_SMALLEST: Final = 1e-20
# Each keyword, with the direction in which it becomes stricter.
_BOUNDS: Final = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}


def narrow_bounds(node: dict[str, Any]) -> None:
    """Move extreme bounds inwards, so that every value within them still fits the schema."""
    for key, inwards in _BOUNDS.items():
        bound = node.get(key)
        if not isinstance(bound, int | float):
            continue
        if bound * inwards < -_LARGEST:
            node[key] = -inwards * _LARGEST
        elif 0 < abs(bound) < _SMALLEST:
            node[key] = inwards * _SMALLEST if bound * inwards > 0 else 0
