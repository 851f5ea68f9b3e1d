"""Speech from Piper voices."""

from backends.piper.backend import PiperBackend

__all__ = ["PiperBackend"]
