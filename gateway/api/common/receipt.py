"""The receipt of a reply that is not a JSON object."""

import json
from typing import Any

# Proxies refuse a reply whose headers pass 4 KiB.
MAX_IGNORED_BYTES = 2048


def receipt_header(receipt: dict[str, Any]) -> dict[str, str]:
    """JSON in ASCII, so that no field name that a client made up can break the header."""
    ignored = list(receipt["ignored"])
    while len(json.dumps(ignored)) > MAX_IGNORED_BYTES:
        ignored.pop()
    if left_out := len(receipt["ignored"]) - len(ignored):
        ignored.append(f"and {left_out} more")
    text = json.dumps({**receipt, "ignored": ignored}, separators=(",", ":"))
    return {"X-Llamayard": text.replace("\x7f", "\\u007f")}
