"""The examples of /me/connect are run as they are given."""

import json
import subprocess
import sys
from urllib.parse import quote

import pytest

from tests.support.server import Server, clean_environment

KEY = "secret-key-1"
NAME = 'it\'s "$odd" é'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("connect"), API_KEY=KEY)
    server.add_scripted(NAME, context_size=16384)
    server.start().http.headers["authorization"] = f"Bearer {KEY}"
    yield server
    server.stop()


@pytest.fixture(scope="module")
def snippets(server):
    reply = server.get(f"/me/connect/{quote(NAME)}")
    assert KEY not in json.dumps(reply)
    return {snippet["title"]: snippet for snippet in reply["snippets"]}


def run(*command):
    environment = clean_environment(API_KEY=KEY, NO_PROXY="*", no_proxy="*")
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def test_curl_and_python_get_an_answer(snippets):
    assert json.loads(run("sh", "-c", snippets["curl"]["text"]))["model"] == NAME
    assert run(sys.executable, "-c", snippets["Python"]["text"]) == "Hello there\n"


def test_an_agent_gets_its_key_and_model_or_the_reason_why_not(snippets):
    show = "opencode() { printenv YARD_API_KEY OPENCODE_CONFIG_CONTENT; }\n"
    key, config = run("sh", "-c", show + snippets["OpenCode"]["text"]).splitlines()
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
