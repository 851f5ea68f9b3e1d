"""The server's settings: their table, and how flags and variables fill it."""

from gateway.settings.table import Settings

__all__ = ["Settings"]
