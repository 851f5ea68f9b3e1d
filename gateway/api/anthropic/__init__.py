"""Anthropic's Messages API."""

from gateway.api.routing import Router

router = Router()
