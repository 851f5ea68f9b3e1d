"""Half of a surrogate pair, as JavaScript's `slice` leaves it, is valid JSON but not valid text."""

import re
from typing import Final

# A pair, or else one half.
_ESCAPES: Final = re.compile(rb"\\u[dD](?:[89abAB]\w\w\\u[dD][c-fC-F]|[89a-fA-F])[0-9a-fA-F]{2}")
_REPLACEMENT: Final = rb"\ufffd"


def without_lone_surrogates(document: bytes) -> bytes:
    """The JSON with U+FFFD in place of each. Its length stays the same, so an error's column does too."""
    mended, at = bytearray(), 0
    while found := _ESCAPES.search(document, at):
        start, at = found.span()
        run_start = start
        while run_start and document[run_start - 1] == ord("\\"):
            run_start -= 1
        if (start - run_start) % 2:
            # Its backslash is escaped, so it is plain text. What follows it may still be an escape.
            at = start + len(_REPLACEMENT)
        elif at - start == len(_REPLACEMENT):
            mended = mended or bytearray(document)
            mended[start:at] = _REPLACEMENT
    return bytes(mended) or document
