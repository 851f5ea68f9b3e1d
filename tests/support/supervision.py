"""What the supervision tests do to a server: hold streams open, and watch its workers from outside."""

import json
import re
import socket
from pathlib import Path

import psutil

from tests.support.server import HI, SCRIPTED, Server, wait_for

TROUBLED = f"troubled:{Path(__file__).with_name('troubled.py')}:TroubledBackend"
BACKENDS = f"{SCRIPTED},{TROUBLED}"


def add_troubled(server, name, script=None, **config):
    """Add a model that troubled.py plays. Touch the returned file to let its replies end."""
    release = server.folder / f"{name}.release"
    options = [f"script:{json.dumps({'release': str(release), **(script or {})})}"]
    server.add_model(name, backend="troubled", options=options, **config)
    return release


def troubled_server(folder, **env):
    return Server(folder, PYTHON_BACKENDS=BACKENDS, **env)


class Stream:
    """A streamed chat whose headers have arrived. Nothing more is read until it is asked for."""

    def __init__(self, server, model, messages=HI, headers=None, **fields):
        body = {"model": model, "messages": messages, "stream": True, **fields}
        request = server.http.build_request("POST", "/v1/chat/completions", json=body, headers=headers)
        self.response = server.http.send(request, stream=True)
        assert self.response.status_code == 200, self.response.read()
        self.id = self.response.headers["x-request-id"]
        lines = self.response.iter_lines()
        self.events = (json.loads(line[6:]) for line in lines if line.startswith("data: {"))

    def read_text(self):
        """Wait for the next piece of text."""
        return next(filter(None, (event["choices"][0]["delta"].get("content") for event in self.events)))

    def ending(self):
        """Read to the end. The error object if there was one, else the finish reason."""
        events = list(self.events)
        reasons = [choice["finish_reason"] for event in events for choice in event.get("choices", [])]
        (ending,) = [*filter(None, reasons), *(event["error"] for event in events if "error" in event)]
        return ending

    def close(self):
        self.response.close()


def send_unread(server, model, messages=HI, **fields):
    """Send a chat, and return its socket with nothing read."""
    body = json.dumps({"model": model, "messages": messages, **fields}).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    client = socket.create_connection(("127.0.0.1", server.port))
    client.sendall(head.encode() + body)
    return client


def requests_of(server, model, phase=None):
    listed = server.http.get("/admin/requests").json()
    return [each for each in listed if each["model"] == model and phase in (None, each["phase"])]


def wait_for_requests(server, model, count, phase=None):
    wait_for(lambda: len(requests_of(server, model, phase)) == count, what=f"{count} requests to {model}")
    return requests_of(server, model, phase)


def worker_of(server, model):
    """The model's one worker, as soon as it has a process."""
    (worker,) = wait_for(lambda: [each for each in server.workers(model) if each["pid"]], what=model)
    return worker


def process_of(server, model):
    return psutil.Process(worker_of(server, model)["pid"])


def has_ended(process):
    """A zombie has ended too: an orphan is reaped by the machine's first process, or never."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def reports_of(server, model):
    return [report for report in server.http.get("/admin/crashes").json() if report["model"] == model]


def report_named_in(server, error):
    """The crash report that an error points at. The error must hold its cause and its remedy."""
    report_id = re.search(r"crash-[\w-]+", error["message"])[0]
    (report,) = [each for each in server.http.get("/admin/crashes").json() if each["id"] == report_id]
    assert report["cause"] in error["message"]
    assert report["remedy"] in error["message"]
    return report


def error_of(response, status, code):
    assert response.status_code == status, response.text
    assert response.json()["error"]["code"] == code, response.text
    return response.json()["error"]
