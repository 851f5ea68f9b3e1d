"""Reading text in the encodings that editors use, and writes that a crash cannot leave half done."""

import json
import os
import secrets
from pathlib import Path


def write_atomically(path: Path, data: bytes, mode: int = 0o644) -> None:
    """Replace `path` with `data`, so that a reader sees the old content or the new, never a part."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def decode_text(data: bytes) -> str:
    """The text of a file as editors save it, with plain newlines."""
    # Imported here, since a command that reads no config or .env file starts sooner without it.
    from charset_normalizer import from_bytes

    # JSON's rule tells the Unicode encodings apart for any text that starts in ASCII, with or without a mark.
    # With no sample to score, the first encoding that fits wins; scoring takes some short UTF-8 for UTF-16.
    # cp850 fits any bytes, so the ASCII lines of a file in another code page are still read.
    encodings = [json.detect_encoding(data).removesuffix("-sig"), "cp1252", "cp850"]
    matches = from_bytes(data, steps=1, chunk_size=0, cp_isolation=encodings, preemptive_behaviour=False)
    return str(matches[0]).replace("\r\n", "\n").replace("\r", "\n")
