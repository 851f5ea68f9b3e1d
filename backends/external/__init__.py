"""A worker that hands its jobs to a server speaking LocalAI's `backend.Backend` service."""

from backends.external.backend import ExternalBackend

__all__ = ["ExternalBackend"]
