"""Checks the built-in gallery against Hugging Face. It downloads no weights."""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path
from typing import Final

from gateway.errors import YardError
from gateway.gallery.progress import Progress
from gateway.gallery.resolve import planner, recipe, sources
from gateway.gallery.resolve.documents import Documents
from gateway.net.fetch import Fetcher
from gateway.settings import Settings
from gateway.units import format_bytes

# The size of a conversion is only an estimate.
SIZE_TOLERANCE: Final = 0.15


def _refuse_cached_listing(progress: Progress) -> None:
    raise YardError("download_failed", progress.message, "Run this where the Hub can be reached")


async def check(listed: sources.Listed, settings: Settings) -> str:
    """What a pull would fetch. Raises YardError if the entry is stale."""
    found = await recipe.of_listed(listed, Documents(settings).latest, settings)
    plan = await planner.plan_for(found, settings, _refuse_cached_listing)
    files, conversions = plan.artifacts.files, plan.artifacts.conversions
    size_bytes = sum(each.size_bytes for each in conversions)
    for file in files:
        async with Fetcher(settings, file.policy).open(file.url, method="HEAD") as opened:
            size_bytes += opened.length
            if file.sha256 and opened.sha256 not in ("", file.sha256):
                raise YardError("conflict", f"{file.url} has the SHA-256 {opened.sha256}", "Correct sha256")
            if file.size_bytes not in (0, opened.length):
                raise YardError("conflict", f"{file.url} has {opened.length} bytes", "Correct its size")
    if abs(size_bytes - plan.stated_bytes) > size_bytes * SIZE_TOLERANCE:
        cause = f"It states {plan.stated_bytes} bytes, but takes {size_bytes}"
        raise YardError("conflict", cause, "Correct its size")
    fetched = [file.url.rpartition("/")[2] for file in files] + [each.source for each in conversions]
    return f"{', '.join(fetched)} ({format_bytes(size_bytes)})"


async def check_all(names: list[str], settings: Settings) -> bool:
    entries = await sources.entries_of(sources.BUILT_IN, Documents(settings).latest, settings)
    by_name, is_sound = {each.name: each for each in entries}, True
    for name in names or by_name:
        try:
            if name not in by_name:
                raise YardError("model_not_found", "There is no such entry", "See `llamayard search`")
            print(f"ok      {name}: {await check(by_name[name], settings)}")
        except YardError as error:
            is_sound = False
            print(f"FAILED  {name}: {error}")
    return is_sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the entries to check (default: all)")
    names = parser.parse_args().names
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(models_path=Path(folder).resolve(), state_path=Path(folder, "state"))
        sys.exit(0 if asyncio.run(check_all(names, settings)) else 1)


if __name__ == "__main__":
    main()
