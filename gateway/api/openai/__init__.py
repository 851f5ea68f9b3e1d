"""OpenAI's text routes, with LocalAI's aliases and extra fields."""

from gateway.api.http.routing import Router
from gateway.api.openai import chat, completions, models, responses, tokenize

router = Router()
router.include(chat.router, completions.router, responses.router, models.router, tokenize.router)
