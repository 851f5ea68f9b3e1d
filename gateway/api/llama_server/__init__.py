"""llama-server's own routes. Those that take OpenAI's requests are in that dialect."""

from gateway.api.http.routing import Router
from gateway.api.llama_server import completion, status
from gateway.api.llama_server.errors import llama_server_error

router = Router(errors=llama_server_error)
router.include(completion.router, status.router)
