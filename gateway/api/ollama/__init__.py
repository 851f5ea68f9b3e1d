"""Ollama's API."""

from gateway.api.http.routing import Router
from gateway.api.ollama import create, embeddings, inference, library, models
from gateway.api.ollama.common import ollama_error

router = Router(errors=ollama_error)
router.include(inference.router, embeddings.router, models.router, library.router, create.router)
