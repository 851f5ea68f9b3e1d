"""What the operator asks to have installed at the start."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Final, NoReturn

from gateway.catalog.config import files
from gateway.catalog.config.entries import Entry, fields_of, load_document, read_entry
from gateway.catalog.watch import read_small
from gateway.errors import YardError
from gateway.files import decode_text
from gateway.net import uris
from gateway.settings import Settings

# A URI, or a backend that takes a repository's name for its weights.
_MAY_DOWNLOAD: Final = re.compile(r"://|hf\.co/|github:|sentencetransformers|huggingface|rerankers", re.I)


def has_work(settings: Settings) -> bool:
    """Whether there may be anything to fetch. It reads no weights, so an idle server is ready at once."""
    if settings.preload_models or settings.preload_models_config or settings.models:
        return True
    paths = [settings.models_path / name for name in files.list_folder(settings.models_path)[0]]
    for path in filter(None, (*paths, settings.config_file)):
        with suppress(YardError):
            if _MAY_DOWNLOAD.search(decode_text(read_small(path))):
                return True
    return False


def requests(settings: Settings) -> Iterator[tuple[str, Callable[[], Entry]]]:
    """A label and a parse function for each item. Only the function raises, so a bad item stops no other."""
    from gateway.gallery.resolve.recipe import request_for

    for number, item in enumerate(settings.preload_models, 1):
        yield _labelled(item, f"PRELOAD_MODELS, item {number}")
    if path := settings.preload_models_config:
        try:
            document = load_document(read_small(path), str(path)) or []
        except YardError as error:
            yield "PRELOAD_MODELS_CONFIG", partial(_raise, error)
        else:
            for number, item in enumerate(document if isinstance(document, list) else [document], 1):
                yield _labelled(item, f"{path}, item {number}")
    for reference in settings.models:
        yield uris.shown(reference), partial(request_for, reference)


def _labelled(item: Any, where: str) -> tuple[str, Callable[[], Entry]]:
    fields = fields_of(item) if isinstance(item, dict) else {}
    label = next((str(fields[key]) for key in ("name", "id", "url") if fields.get(key)), where)
    return uris.shown(label), partial(read_entry, item, where)


def _raise(error: YardError) -> NoReturn:
    raise error
