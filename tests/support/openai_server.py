"""An OpenAI-compatible server on loopback that plays set replies: vLLM's, and those of a faulty server.

Run as `python openai_server.py --port N [ARGUMENT...]`, it is a program that takes its key from VLLM_API_KEY.
"""

import json
import os
import select
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CONTEXT = 100


def chunk(finish_reason=None, index=0, usage=None, **delta):
    counts = {"usage": {"prompt_tokens": usage[0], "completion_tokens": usage[1]}} if usage else {}
    return {"choices": [{"index": index, "delta": delta, "finish_reason": finish_reason}], **counts}


def totals(prompt, completion, **more):
    return {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": completion, **more}}


def stream(*pieces):
    """Each piece is an event's object, raw bytes, a pause in seconds, or an iterator of such pieces."""
    return 200, {"content-type": "text/event-stream"}, pieces


def whole(status, body, **headers):
    return status, headers, [body if isinstance(body, bytes) else json.dumps(body).encode()]


HELLO = stream(chunk(content="Hello"), chunk("stop"), totals(7, 1), b"data: [DONE]\n\n")


class OpenAiServer(ThreadingHTTPServer):
    """`/vllm/v1` lists the model `m` as vLLM does, and any other base as an unknown server would."""

    def __init__(self, key, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.key, self.url = key, f"http://127.0.0.1:{self.server_port}"
        self.play()

    def start(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def stop(self):
        self.shutdown()
        self.server_close()

    def play(self, *replies):
        """Answer the next requests with these, and any further one with HELLO."""
        self.replies, self.requests, self.open_count = list(replies), [], 0


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        vllm = {"owned_by": "vllm", "max_model_len": CONTEXT} if self.path.startswith("/vllm") else {}
        found = self.path.endswith("/v1/models")
        self._send(whole(200, {"data": [{"id": "m", **vllm}]}) if found else whole(404, b"<html>No</html>"))

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.requests.append({"path": self.path, "headers": dict(self.headers), "body": body})
        self.requests = server.requests
        words = json.dumps(body.get("messages"))
        if "die now" in words:
            os._exit(7)
        server.open_count += 1
        self._send(stream(60) if "hang now" in words else server.replies.pop(0) if server.replies else HELLO)
        # A reply that outlives its test does not count in the next.
        server.open_count -= self.requests is server.requests

    def _send(self, reply):
        given = self.headers.get("authorization")
        if given != f"Bearer {self.server.key}":
            reply = whole(401, {"error": {"message": f"Incorrect key: {given}"}})
        status, headers, pieces = reply
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self._write(pieces)

    def _write(self, pieces):
        for piece in pieces:
            if isinstance(piece, dict):
                self.wfile.write(b"data: %b\r\n\r\n" % json.dumps(piece).encode())
            elif isinstance(piece, bytes):
                self.wfile.write(piece)
            elif not isinstance(piece, int | float):
                self._write(piece)
            elif select.select([self.connection], [], [], piece)[0]:
                raise ConnectionError

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    key = os.environ["VLLM_API_KEY"]
    # In two writes, as a buffer may cut it.
    print(f"started with {sys.argv[1:]} and the key {key[:5]}", end="", flush=True)
    time.sleep(0.1)
    print(key[5:], flush=True)
    OpenAiServer(key, int(sys.argv[sys.argv.index("--port") + 1])).serve_forever()
