"""Anthropic's Messages API."""

from gateway.api.anthropic.routes import router

__all__ = ["router"]
