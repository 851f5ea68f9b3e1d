"""Unloads a worker that would never expire, once no config asks for it any more."""

import asyncio
from typing import Final

from gateway.catalog import Catalog, Model
from gateway.catalog.watch import Stamp, stamp
from gateway.errors import YardError
from gateway.fleet.fleet import Fleet

CHECK_S: Final = 1.0


async def unload_deleted(fleet: Fleet, catalog: Catalog) -> None:
    """Runs for ever. A model must be missing twice in a row, since an editor saves by replacing the file."""
    confirmed: dict[str, Stamp] = {}
    missing: set[str] = set()
    while True:
        await asyncio.sleep(CHECK_S)
        missed_before, missing = missing, set()
        confirmed_before, confirmed = confirmed, {}
        for model in fleet.kept_models():
            seen = stamp(model.path or model.weights or "")
            is_unchanged = seen and confirmed_before.get(model.fingerprint) == seen
            if is_unchanged or await asyncio.to_thread(_is_wanted, catalog, model):
                confirmed[model.fingerprint] = seen
            elif model.fingerprint in missed_before:
                fleet.retire(model)
            else:
                missing.add(model.fingerprint)


def _is_wanted(catalog: Catalog, loaded: Model) -> bool:
    """False if its config was deleted, renamed, disabled or unpinned. A broken one may yet be mended."""
    try:
        model = catalog.find(loaded.name, wildcards=False)
    except YardError as error:
        return error.code != "model_not_found"
    except OSError:
        return True
    return model.name == loaded.name and (model.pinned or not loaded.pinned)
