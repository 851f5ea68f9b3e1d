"""A loopback host for galleries and downloads, which can also stand in for Hugging Face."""

import hashlib
import json
import re
import threading
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import yaml


def sha256(data):
    return hashlib.sha256(data).hexdigest()


class FileHost:
    """Serves `files`. Each GET of a path first uses up one item of `faults[path]`:

    a number          answer with that status, and the headers in `headers[path]`
    ("cut", n)        close the connection after n bytes
    ("hold", n)       send n bytes, and the rest once `release` is set
    """

    def __init__(self):
        self.files, self.redirects, self.headers = {}, {}, defaultdict(dict)
        self.faults = defaultdict(list)
        self.honours_range = True
        # A longer response is refused, as the Hub's CDN refuses one over 50 GB.
        self.max_response_bytes = float("inf")
        self.token = None
        # Method, path and headers.
        self.requests = []
        self.release = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.host = self
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.address}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.release.set()
        self._server.shutdown()
        self._server.server_close()

    def put(self, path, content):
        """Serve bytes, text, or anything else as YAML, and return the URL."""
        if not isinstance(content, bytes | str):
            content = yaml.safe_dump(content, sort_keys=False)
        self.files[path] = content.encode() if isinstance(content, str) else content
        return self.url + path

    def listed(self, filename, data):
        """Serve `data`, and return its item for an entry's `files`."""
        return {"filename": filename, "uri": self.put(f"/{filename}", data), "sha256": sha256(data)}

    def put_repository(self, repository, files, revision="main"):
        tree = []
        for name, data in files.items():
            self.put(f"/{repository}/resolve/{revision}/{name}", data)
            item = {"type": "file", "path": name, "size": len(data), "oid": sha256(data)[:16]}
            if name.endswith((".gguf", ".safetensors")):
                item["lfs"] = {"oid": sha256(data), "size": len(data), "pointerSize": 130}
            tree.append(item)
        self.put(f"/api/models/{repository}/tree/{revision}", json.dumps(tree))
        return tree

    def gets(self, path):
        """The headers of each GET of `path`."""
        return [headers for *asked, headers in self.requests if asked == ["GET", path]]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        host, path = self.server.host, unquote(self.path.partition("?")[0])
        host.requests.append((self.command, path, self.headers))
        fault = host.faults[path].pop(0) if self.command == "GET" and host.faults[path] else None
        if host.token and self.headers["authorization"] != f"Bearer {host.token}":
            self._start(401)
        elif isinstance(fault, int):
            self._start(fault, **host.headers[path])
        elif path in host.redirects:
            self._start(302, location=host.redirects[path])
        elif path in host.files:
            with suppress(ConnectionError):
                self._send(host, path, *(fault or ("", None)))
        else:
            self._start(404)

    # As a proxy, it notes a tunnel and refuses it.
    do_HEAD = do_CONNECT = do_GET

    def _start(self, status, length=0, **headers):
        self.send_response(status)
        for name, value in {"content-length": length, **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _send(self, host, path, fault, after):
        data, status = host.files[path], 200
        headers = {"etag": f'"{sha256(data)[:16]}"', **host.headers[path]}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["range"] or "")
        if asked and host.honours_range and self.headers["if-range"] in (None, headers["etag"]):
            if (start := int(asked[1])) >= len(data):
                return self._start(416)
            last = min(int(asked[2] or len(data)), len(data) - 1)
            headers["content-range"] = f"bytes {start}-{last}/{len(data)}"
            data, status = data[start : last + 1], 206
        if len(data) > host.max_response_bytes:
            return self._start(400)
        self._start(status, len(data), **headers)
        if self.command == "GET":
            self.wfile.write(data[:after])
            if fault == "hold" and host.release.wait(240):
                self.wfile.write(data[after:])
        return None
