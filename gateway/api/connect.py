"""Examples that call a model from curl, Python and the coding agents. None of them holds a key."""

import json
import shlex
from dataclasses import dataclass, field
from typing import Any, Final

from starlette.datastructures import URL
from starlette.responses import JSONResponse, Response

from gateway.agents import AGENTS, ANY_KEY, Target
from gateway.api.common.fields import invalid
from gateway.api.common.visible import find_visible
from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Router
from gateway.errors import YardError

MAX_URL_CHARS: Final = 2048

router = Router()


@dataclass(frozen=True)
class Example:
    path: str
    fields: dict[str, Any]
    # The method of OpenAI's client, if it has one, and the line that uses its `reply`.
    method: str = ""
    use: str = ""
    curl_flags: str = ""
    # The files of a form, by field.
    uploads: dict[str, str] = field(default_factory=dict)


# By ability. A model gets the first that it has.
EXAMPLES: Final = {
    "chat": Example(
        "chat/completions",
        {"messages": [{"role": "user", "content": "Hello"}]},
        "chat.completions.create",
        "print(reply.choices[0].message.content)",
    ),
    "completion": Example(
        "completions",
        {"prompt": "Once upon a time", "max_tokens": 64},
        "completions.create",
        "print(reply.choices[0].text)",
    ),
    "embeddings": Example(
        "embeddings", {"input": "Hello"}, "embeddings.create", "print(reply.data[0].embedding)"
    ),
    "rerank": Example("rerank", {"query": "A fruit", "documents": ["An apple", "A car"]}, use="print(reply)"),
    "transcription": Example(
        "audio/transcriptions",
        {},
        "audio.transcriptions.create",
        "print(reply.text)",
        uploads={"file": "speech.wav"},
    ),
    "speech": Example(
        "audio/speech",
        {"input": "Hello", "voice": "alloy", "response_format": "wav"},
        "audio.speech.create",
        'reply.write_to_file("speech.wav")',
        curl_flags="-o speech.wav",
    ),
    "image": Example(
        "images/generations", {"prompt": "A llama"}, "images.generate", "print(reply.data[0].url)"
    ),
}


@router.get("/me/connect/{name:path}", polled=True)
async def connect(context: RequestContext) -> Response:
    """Examples that call a model. `url` is the server's address as the caller knows it."""
    name, url = context.request.path_params["name"], _server_url(context)
    model, needs_key = await find_visible(context, name), context.services.keys.requires_key
    snippets = []
    if example := next((EXAMPLES[each] for each in EXAMPLES if each in model.abilities), None):
        snippets.append(_snippet("curl", "sh", curl_command(example, url, name, needs_key)))
        snippets.append(_snippet("Python", "python", python_program(example, url, name, needs_key)))
    if "chat" in model.abilities:
        target = Target(
            url, name, context.services.fleet.context_size(model) or 0, "vision" in model.abilities
        )
        snippets += [_agent_snippet(command, target, needs_key) for command in AGENTS]
    return JSONResponse({"needs_key": needs_key, "snippets": snippets})


def _server_url(context: RequestContext) -> str:
    """Behind a proxy, only the caller knows the scheme and the path."""
    text = context.request.query_params.get("url") or str(context.request.base_url)
    try:
        url = URL(text)
        is_plain = url.scheme in ("http", "https") and url.hostname and "@" not in url.netloc
    except ValueError:
        is_plain = False
    if not is_plain or len(text) > MAX_URL_CHARS or not text.isprintable():
        cause = f"url is not an http or https address of at most {MAX_URL_CHARS} characters, with no password"
        raise invalid(cause, "Correct it, or leave it out", param="url")
    return text.rstrip("/")


def _snippet(title: str, language: str, text: str | None, **more: str) -> dict[str, str | None]:
    return {"title": title, "language": language, "text": text, "launch": None, "problem": None, **more}


def _agent_snippet(command: str, target: Target, needs_key: bool) -> dict[str, str | None]:
    agent = AGENTS[command]
    try:
        agent.check_context(target.model, target.context_size)
    except YardError as error:
        return _snippet(agent.title, "sh", None, problem=str(error))
    setup = agent.setup(target)
    script = agent.script(setup.variables, [command, *setup.arguments], needs_key)
    launch = shlex.join(["llamayard", "launch", command, "--model", target.model])
    return _snippet(agent.title, "sh", script, launch=launch)


def _literal(value: object) -> str:
    """JSON that is Python too, as long as it has no true, false or null."""
    return json.dumps(value, ensure_ascii=False)


def curl_command(example: Example, url: str, model: str, needs_key: bool) -> str:
    lines = [f"curl {shlex.quote(f'{url}/v1/{example.path}')} {example.curl_flags}".rstrip()]
    if needs_key:
        lines.append('-H "Authorization: Bearer $API_KEY"')
    if example.uploads:
        lines.append(f"--form-string {shlex.quote(f'model={model}')}")
        lines += [f"-F {name}=@{file}" for name, file in example.uploads.items()]
    else:
        lines.append("-H 'Content-Type: application/json'")
        lines.append(f"-d {shlex.quote(_literal({'model': model, **example.fields}))}")
    return " \\\n  ".join(lines)


def python_program(example: Example, url: str, model: str, needs_key: bool) -> str:
    fields = {"model": model, **example.fields}
    if example.method:
        method, arguments = example.method, [f"{name}={_literal(value)}" for name, value in fields.items()]
        arguments += [f'{name}=open("{file}", "rb")' for name, file in example.uploads.items()]
    else:
        method, arguments = "post", [f'"/{example.path}"', f"body={_literal(fields)}", "cast_to=object"]
    key = 'os.environ["API_KEY"]' if needs_key else _literal(ANY_KEY)
    lines = [
        *(["import os"] if needs_key else []),
        "from openai import OpenAI",
        "",
        f"client = OpenAI(base_url={_literal(f'{url}/v1')}, api_key={key})",
        f"reply = client.{method}(",
        *(f"    {argument}," for argument in arguments),
        ")",
        example.use,
    ]
    return "\n".join(lines)
