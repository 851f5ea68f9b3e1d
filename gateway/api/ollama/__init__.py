"""Ollama's API."""

from gateway.api.ollama.common import ollama_error
from gateway.api.routing import Router

router = Router(errors=ollama_error)
