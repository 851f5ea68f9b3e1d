"""Pictures from stable-diffusion.cpp."""

from backends.diffusion.backend import DiffusionBackend

__all__ = ["DiffusionBackend"]
