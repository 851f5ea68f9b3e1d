"""Speech to text and text to speech, in OpenAI's and LocalAI's shapes."""

from gateway.api.audio import speech, transcriptions
from gateway.api.http.routing import Router

router = Router()
router.include(transcriptions.router, speech.router)
