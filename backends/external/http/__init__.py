"""A worker that hands its jobs to an OpenAI-compatible server, such as vLLM or llama-server."""

from backends.external.http.backend import HttpBackend

__all__ = ["HttpBackend"]
