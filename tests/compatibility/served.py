"""The part of the public surface that a running server shows. Facts are `(subject, fact)`.

Routes and request fields come from /openapi.json. It describes only some replies, so real ones are read too.
"""

import json
import re
from contextlib import closing
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from gateway.keys.owner import read_owner_key
from tests.support.file_host import FileHost
from tests.support.ollama_store import OllamaStore
from tests.support.server import HI, SCRIPTED, Server, wait_for
from tests.support.tiny_models import write_tiny_model

_CANNED = f"canned:{Path(__file__).with_name('canned.py')}:CannedBackend"
_JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
# Clients branch on the values of these keys.
_TAGS = {"type", "object", "role", "finish_reason", "stop_reason", "done_reason"}
# The keys under these depend on the model or the machine.
_OPAQUE = {"model_info", "config", "sources", "settings", "counters"}
_HEADERS = ("x-request-id", "x-llamayard", "x-total-count", "x-unread-galleries")

_CHAT = {"messages": HI, "logprobs": True, "top_logprobs": 1}
_STREAMABLE = {
    "/v1/chat/completions": _CHAT | {"stream_options": {"include_usage": True}},
    "/v1/completions": {"prompt": "Hi", "logprobs": 1},
    "/v1/edits": {"instruction": "Fix", "input": "teh"},
    "/v1/responses": {"input": "Hi", "top_logprobs": 1},
    "/v1/messages": {"messages": HI, "max_tokens": 9, "thinking": {"type": "adaptive"}},
    "/api/chat": _CHAT | {"think": True},
    "/api/generate": {"prompt": "Hi", "logprobs": True},
}
_POSTS = [
    *((path, body | {"stream": stream}) for path, body in _STREAMABLE.items() for stream in (False, True)),
    ("/v1/responses/input_tokens", {"input": "Hi"}),
    ("/v1/messages/count_tokens", {"messages": HI}),
    ("/v1/tokenize", {"content": "Hi"}),
    ("/v1/detokenize", {"tokens": [1]}),
    ("/v1/embeddings", {"input": "Hi"}),
    ("/api/embed", {"input": "Hi"}),
    ("/api/embeddings", {"prompt": "Hi"}),
    ("/v1/rerank", {"query": "Hi", "documents": ["Hi"], "truncation": True}),
    ("/v1/audio/speech", {"input": "Hi"}),
    ("/v1/audio/speech", {"input": "Hi", "stream_format": "sse"}),
    ("/tts", {"input": "Hi"}),
    ("/v1/images/generations", {"prompt": "Hi"}),
    ("/v1/images/generations", {"prompt": "Hi", "response_format": "b64_json"}),
]
_FORMS = [
    *({"response_format": name} for name in ("json", "text", "srt", "vtt", "lrc")),
    {"response_format": "verbose_json", "timestamp_granularities[]": "word"},
    {"language": "en", "prompt": "Hi", "temperature": "0", "translate": "true", "stream": "true"},
]
_GETS = [
    *("/healthz", "/readyz", "/version", "/system", "/v1/models", "/v1/models/tiny"),
    *("/api/tags", "/api/ps", "/api/version", "/backend/monitor?model=tiny"),
    *("/admin/preload", "/admin/workers", "/admin/models", "/admin/models/tiny", "/admin/requests/recent"),
    *("/admin/crashes", "/admin/folder", "/models/galleries", "/models/available?search=shop@&limit=1"),
    *("/admin/devices", "/admin/history", "/admin/gallery?search=shop@&limit=1", "/me/connect/tiny"),
]


def facts(folder):
    with closing(FileHost()) as host:
        entry = {"name": "notes", "description": "Notes", "files": [host.listed("notes.txt", b"notes")]}
        # Without a size, `runs_here` is null.
        entry["size"] = "5B"
        (store := OllamaStore(folder / "ollama")).put("found", model=b"weights")
        server = Server(
            folder,
            PYTHON_BACKENDS=f"{_CANNED},{SCRIPTED}",
            GALLERIES=json.dumps([{"name": "shop", "url": host.put("/index.yaml", [entry])}]),
            MAX_LOADED_MODELS=1,
            OLLAMA_MODELS=store.root,
            LMSTUDIO_MODELS=folder / "none",
            HF_HUB_CACHE=folder / "none",
        )
        server.add_model("canned", backend="canned")
        server.add_scripted("crashing", {"exit_after": 1})
        server.add_scripted("slow", {"delay_s": 0.05, "repeat": 10_000})
        server.add_model("tiny", write_tiny_model(server.folder / "tiny.gguf"), context_size=256, kv_pool=256)
        try:
            server.start()
            yield from _documented(server.get("/openapi.json"))
            yield from _inference(server)
            yield from _failures(server)
            yield from _management(server)
            yield from _metrics(server.http.get("/metrics").text)
            yield from _keys(server)
        finally:
            server.stop()


def _documented(document):
    schemas = document["components"]["schemas"]
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {re.sub(r'{[^}]*}', '{}', path)}"
            yield f"route {route}", "exists"
            if not operation["security"]:
                yield f"route {route}", "needs no key"
            if original := re.fullmatch(r"The same as (.+)\.", operation["summary"]):
                yield f"route {route}", f"is the same as {re.sub(r'{[^}]*}', '{}', original[1])}"
                continue
            for content in operation.get("requestBody", {}).get("content", {}).values():
                yield from _schema(f"request {route} $", content["schema"], schemas, "requires")
            for media_type, content in operation["responses"]["200"].get("content", {}).items():
                # Kept apart, or a field that is still described would hide its loss from a real reply.
                described = _schema(_reply(route, media_type), content["schema"], schemas, "always has")
                yield from ((f"documented {subject}", fact) for subject, fact in described)


def _schema(subject, schema, schemas, required, within=()):
    """Facts go by a field's path, so that the classes behind it may change their names."""
    if reference := schema.get("$ref"):
        if reference not in within:
            named = schemas[reference.rpartition("/")[2]]
            yield from _schema(subject, named, schemas, required, (*within, reference))
        return
    for branch in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from _schema(subject, branch, schemas, required, within)
    kinds = schema.get("type", [])
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        # A field that takes any number also takes a whole one.
        is_wider = kind == "number" and required == "requires"
        yield from ((subject, each) for each in ({kind, "integer"} if is_wider else {kind}) - {"null"})
    for value in [schema["const"]] if "const" in schema else schema.get("enum", ()):
        yield subject, f"value {json.dumps(value)}"
    yield from ((subject, f"{required} {name}") for name in schema.get("required", ()))
    for name, child in schema.get("properties", {}).items():
        yield subject, f"has {name}"
        yield from _schema(_child(subject, name), child, schemas, required, within)
    for suffix, child in (("[]", schema.get("items")), (".*", schema.get("additionalProperties"))):
        if isinstance(child, dict):
            yield from _schema(subject + suffix, child, schemas, required, within)


def _reply(route, media_type):
    return f"reply {route} $" if media_type == "application/json" else f"stream {route} $"


def _child(subject, name):
    # Every reply has the same receipt, so it is listed once.
    return "receipt $" if name == "llamayard" else f"{subject}.{name}"


def _inference(server):
    for path, body in _POSTS:
        response = server.http.post(path, json={"model": "canned"} | body)
        yield from _observed(response, sent=body)
    for form in _FORMS:
        fields = {"data": {"model": "canned"} | form, "files": {"file": b"sound"}}
        variant = f"({form.get('response_format', 'stream')})"
        response = server.http.post("/v1/audio/transcriptions", **fields)
        yield from _observed(response, f"/v1/audio/transcriptions {variant}", sent=form)


def _failures(server):
    for path in ("/v1/chat/completions", "/v1/messages", "/api/chat"):
        response = server.http.post(path, json={"model": "absent", "messages": HI, "max_tokens": 1})
        yield from _observed(response, f"{path} (unknown model)")
    yield from _observed(server.chat("crashing", stream=True), "/v1/chat/completions (crash)")
    body = {"model": "slow", "messages": HI, "stream": True}
    with server.http.stream("POST", "/v1/chat/completions", json=body) as running:
        yield from _observed(server.http.get("/admin/requests"))
        cancelled = server.http.delete(f"/admin/requests/{running.headers['x-request-id']}")
        yield from _observed(cancelled, "/admin/requests/{}")


def _management(server):
    http = server.http
    yield from _observed(http.post("/admin/models/tiny/load"), "/admin/models/{}/load")
    yield from _observed(chat := server.chat("tiny", max_tokens=2), "/v1/chat/completions (llama)")
    yield from _observed(http.get(f"/me/requests/{chat.headers['x-request-id']}"), "/me/requests/{}")
    yield from _observed(http.get("/me"))
    # It appears once the idle worker has computed the start of the next turn.
    wait_for(lambda: "ahead_tokens" in server.workers("tiny")[0]["counters"], what="the counter ahead_tokens")
    yield from _observed(http.post("/api/show", json={"model": "tiny"}))
    for path in _GETS:
        yield from _observed(http.get(path), path.replace("/tiny", "/{}"))
    yield from (
        ("reply GET /admin/workers $[].counters", f"has {name}")
        for name in server.workers("tiny")[0]["counters"]
    )
    yield from _observed(http.post("/backend/shutdown", json={"model": "tiny"}))
    yield from _observed(http.post("/admin/models/tiny/unload"), "/admin/models/{}/unload")
    yield from _observed(started := http.post("/models/apply", json={"id": "shop@notes"}))
    job = f"/models/jobs/{started.json()['uuid']}"
    wait_for(lambda: server.get(job)["processed"])
    yield from _observed(http.get(job), "/models/jobs/{}")
    yield from _observed(http.post("/models/delete/notes"), "/models/delete/{}")
    yield from _observed(http.get("/admin/imports"))
    yield from _observed(http.post("/admin/imports", json={"id": "ollama@found"}))
    yield from _observed(http.post("/api/create", json={"model": "made", "from": "tiny", "stream": False}))


def _keys(server):
    """This comes last, since the first named key closes the server."""
    http, owner_key = server.http, read_owner_key(server.state, ("127.0.0.1", server.port))
    limits = {"admin": True, "models": ["canned"], "tokens_per_day": 1000, "max_parallel": 1}
    made = http.post("/admin/keys", json={"name": "ann", **limits}, headers={"x-api-key": owner_key})
    yield from _observed(made)
    http.headers["x-api-key"] = made.json()["key"]
    server.chat("canned").raise_for_status()
    for path in ("/admin/keys", "/admin/usage", "/me", "/me/usage", "/me/models"):
        yield from _observed(http.get(path))
    yield from _observed(http.delete("/admin/keys/ann"), "/admin/keys/{}")


def _observed(response, label=None, sent=()):
    route = f"{response.request.method} {label or response.url.path}"
    media_type = response.headers["content-type"].partition(";")[0]
    yield f"reply {route}", f"status {response.status_code} as {media_type}"
    yield from ((f"reply {route}", f"header {name}") for name in _HEADERS if name in response.headers)
    if media_type == "text/event-stream":
        texts = re.findall(r"(?m)^data: (\{.*)", response.text)
        yield from (
            (f"stream {route}", line) for line in re.findall(r"(?m)^event: .*|\[DONE]", response.text)
        )
    else:
        texts = response.text.splitlines() if media_type.endswith("json") else []
    replies = [json.loads(text) for text in texts]
    for reply in replies:
        yield from _shape(_reply(route, media_type), reply)
    # This finds the fields that /openapi.json lacks: those of forms, and second spellings.
    if sent and replies and (receipt := replies[-1].get("llamayard")):
        honoured = {name.removesuffix("[]") for name in sent} - set(receipt["ignored"])
        yield from ((f"request {route}", f"honours {name}") for name in honoured)


def _shape(subject, value, key=""):
    if value is not None:
        yield subject, f"value {json.dumps(value)}" if key in _TAGS else _JSON_TYPES[type(value)]
    if isinstance(value, list):
        for item in value:
            yield from _shape(f"{subject}[]", item)
    elif isinstance(value, dict) and key not in _OPAQUE:
        for name, child in value.items():
            # This alone is said of a null, which may gain a value in a later release.
            yield subject, f"has {name}"
            yield from _shape(_child(subject, name), child, name)


def _metrics(text):
    for family in text_string_to_metric_families(text):
        if not family.name.startswith("llamayard_"):
            continue
        yield f"metric {family.name}", family.type
        for sample in family.samples:
            for label, value in sample.labels.items():
                is_open = label in ("model", "le")
                yield f"metric {sample.name}", f"label {label}" if is_open else f"label {label}={value}"
