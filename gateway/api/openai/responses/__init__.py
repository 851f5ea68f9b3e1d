"""/v1/responses."""

from gateway.api.openai.responses.routes import router

__all__ = ["router"]
