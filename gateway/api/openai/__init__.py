"""OpenAI's text routes, with LocalAI's aliases and extra fields."""

from gateway.api.openai import chat, completions, models, responses, tokenize
from gateway.api.routing import Router

router = Router()
router.include(chat.router, completions.router, responses.router, models.router, tokenize.router)
