"""The examples of /me/connect are run as they are given."""

import json
import subprocess
from pathlib import Path
from urllib.parse import quote

import pytest

from gateway.api.connect import EXAMPLES, curl_command, python_program
from tests.support.server import SCRIPTED, Server

KEY = "secret-key-1"
NAME = 'it\'s "$odd" é'
CANNED = f"canned:{Path(__file__).parents[2] / 'compatibility/canned.py'}:CannedBackend"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("connect"), API_KEY=KEY, PYTHON_BACKENDS=f"{SCRIPTED},{CANNED}")
    server.add_model("canned", backend="canned")
    server.add_scripted(NAME, context_size=16384)
    server.start().http.headers["authorization"] = f"Bearer {KEY}"
    yield server
    server.stop()


@pytest.fixture(scope="module")
def snippets(server):
    reply = server.get(f"/me/connect/{quote(NAME)}")
    assert KEY not in json.dumps(reply)
    return {snippet["title"]: snippet for snippet in reply["snippets"]}


@pytest.fixture(autouse=True)
def user(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "*")
    (tmp_path / "speech.wav").write_bytes(b"RIFF")


def run(script):
    return subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout


def test_curl_and_python_get_an_answer(snippets, capsys):
    assert json.loads(run(snippets["curl"]["text"]))["model"] == NAME
    exec(snippets["Python"]["text"], {})
    assert capsys.readouterr().out == "Hello there\n"


@pytest.mark.parametrize("ability", EXAMPLES)
def test_each_kind_of_model_has_examples_that_work(server, ability):
    given = (EXAMPLES[ability], server.url, "canned", True)
    run(f"{curl_command(*given)} --fail")
    exec(python_program(*given), {})
    assert [request["outcome"] for request in server.get("/admin/requests/recent")[:2]] == ["ok", "ok"]


def test_an_agent_gets_its_key_and_model_or_the_reason_why_not(snippets):
    show = "opencode() { printenv YARD_API_KEY OPENCODE_CONFIG_CONTENT; }\n"
    key, config = run(show + snippets["OpenCode"]["text"]).splitlines()
    assert (key, json.loads(config)["model"]) == (KEY, f"llamayard/{NAME}")
    assert snippets["Claude Code"]["text"] is None
    assert "needs a context of 32768" in snippets["Claude Code"]["problem"]


def test_the_address_is_the_callers_and_is_checked(server):
    def ask(url):
        return server.http.get(f"/me/connect/{quote(NAME)}", params={"url": url})

    assert "https://box.test/llm/v1/chat" in ask("https://box.test/llm/").json()["snippets"][0]["text"]
    for url in ("box.test", "http://[", "http://a:b@box.test", "http://box.test/\nx", "http://" + "a" * 3000):
        assert ask(url).json()["error"]["param"] == "url"
    assert server.http.get("/me/connect/absent").status_code == 404
