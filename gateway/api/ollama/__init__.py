"""Ollama's API, but for its embedding routes."""

from gateway.api.http.routing import Router
from gateway.api.ollama import inference, library, models
from gateway.api.ollama.common import ollama_error

router = Router(errors=ollama_error)
router.include(inference.router, models.router, library.router)
