"""The models that a folder offers: their configs, read into typed values, and their weights' headers."""

from gateway.catalog.folder import Catalog
from gateway.catalog.model import Broken, Download, Model, RequestDefaults, layered_sampling

__all__ = ["Broken", "Catalog", "Download", "Model", "RequestDefaults", "layered_sampling"]
