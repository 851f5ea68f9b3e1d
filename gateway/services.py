"""The long-lived parts of a running gateway."""

from dataclasses import dataclass

from gateway.catalog import Catalog
from gateway.fleet import Fleet
from gateway.gallery import Gallery
from gateway.settings import Settings


@dataclass(frozen=True)
class Services:
    settings: Settings
    catalog: Catalog
    fleet: Fleet
    gallery: Gallery
