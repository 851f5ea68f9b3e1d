"""/v1/responses."""

from gateway.api.routing import Router

router = Router()
