"""Multipart request bodies. An uploaded file goes to disk as it arrives, so its size costs no memory."""

import tempfile
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager

from starlette.datastructures import FormData, Headers
from starlette.formparsers import MultiPartException, MultiPartParser

from gateway.errors import YardError, save_failed

MAX_FIELDS = 100
MAX_FIELD_BYTES = 64 * 1024
SEND_A_FORM = "Send multipart/form-data, as `curl -F model=NAME -F file=@speech.wav` does"


def is_form(headers: Headers) -> bool:
    return headers.get("content-type", "").lower().startswith("multipart/form-data")


async def read_form(headers: Headers, chunks: AsyncGenerator[bytes, None]) -> FormData:
    """The caller closes the form."""
    parser = MultiPartParser(
        headers, chunks, max_files=1, max_fields=MAX_FIELDS, max_part_size=MAX_FIELD_BYTES
    )
    try:
        with saving_upload():
            return await parser.parse()
    except MultiPartException as error:
        raise YardError("invalid_request", f"The form cannot be read: {error.message}", SEND_A_FORM) from None


@contextmanager
def saving_upload() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Set TMPDIR to a folder with room that the server may write"
        raise save_failed(error, "upload", tempfile.gettempdir(), remedy) from None
