"""Resolve, download, verify and install models."""

from gateway.gallery.gallery import Gallery
from gateway.gallery.progress import Progress

__all__ = ["Gallery", "Progress"]
