"""The optional CPU paths that a crash has switched off."""

from collections.abc import Iterator

from gateway.doctor.finding import Finding
from gateway.fleet.fallback.build_id import build_id
from gateway.fleet.fallback.optional_paths import PATHS
from gateway.fleet.fallback.store import Fallbacks
from gateway.settings import Settings


def examine(settings: Settings) -> Iterator[Finding]:
    """Only a node can tell whether its build is still the one that crashed."""
    fallbacks, ours = Fallbacks(settings.state_path), build_id()
    for each in fallbacks.read():
        if each.build_id == ours or settings.ray_address:
            path = PATHS[each.name]
            where = "" if each.build_id == ours else f"On node {each.node}, unless it was rebuilt since: "
            remedy = f"{path.remedy}. To try it again with this build, delete {fallbacks.file}"
            yield Finding.warning("fallback", f"{where}{each.cause}. {path.cost}", remedy)
