"""The `ollama` package and the `ollama` command against a real model."""

import json
import re
import shutil
import subprocess

import ollama
import pytest

from tests.support.dialects import FRANCE, PAINT, Order, Paint, ollama_client
from tests.support.server import HI, clean_environment

SHORT = {"temperature": 0, "num_predict": 8}


@pytest.fixture(scope="module")
def client(chat_server, smollm2):
    chat_server.add_model("brief", smollm2, context_size=128, parameters={"temperature": 0, "max_tokens": 12})
    return ollama_client(chat_server)


def test_whole_and_streamed_answers_agree(client):
    whole = client.chat("smollm2", FRANCE, options=SHORT)
    chunks = list(client.chat("smollm2", FRANCE, options=SHORT, stream=True))
    assert "Paris" in whole.message.content == "".join(chunk.message.content for chunk in chunks)
    assert whole.eval_count == chunks[-1].eval_count == 8
    assert min(whole.prompt_eval_duration, whole.eval_duration) > 0
    assert whole.load_duration + whole.prompt_eval_duration + whole.eval_duration < whole.total_duration


def test_generate_continues_from_its_context(client):
    first = client.generate("smollm2", "Hi", options=SHORT)
    assert (first.prompt_eval_count, len(first.context)) == (31, 31 + first.eval_count)
    second = client.generate("smollm2", "Again", context=first.context, options=SHORT)
    assert second.context[: len(first.context)] == first.context


def test_raw_prompt_with_logprobs(client):
    reply = client.generate("smollm2", " apple" * 5, raw=True, options=SHORT, logprobs=True, top_logprobs=2)
    assert (reply.prompt_eval_count, reply.context) == (5, None)
    assert "".join(entry.token for entry in reply.logprobs) == reply.response


def test_format(client):
    reply = client.chat("smollm2", HI, format=Order.model_json_schema(), options={"temperature": 0})
    Order.model_validate_json(reply.message.content)
    closing = [{"role": "user", "content": 'Repeat exactly: {"a": 1}'}]
    reply = client.chat("smollm2", closing, format="json", options={"temperature": 0, "num_predict": 60})
    assert isinstance(json.loads(reply.message.content), dict)


def test_tools_and_their_results_reach_the_prompt(client):
    call = {"function": {"name": "paint", "arguments": Paint(colour="red").model_dump()}}
    history = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "done"}]
    counts = [
        client.chat("smollm2", history, tools=tools, options=SHORT).prompt_eval_count
        for tools in ([], [PAINT])
    ]
    assert 31 < counts[0] < counts[1]


def test_old_turns_are_dropped_unless_truncate_is_false(chat_server, client):
    history = [{"role": "user", "content": " apple" * 200}, {"role": "assistant", "content": "Yes"}, *HI]
    body = {"model": "brief", "messages": history, "stream": False}
    assert chat_server.http.post("/api/chat", json=body).json()["llamayard"]["trimmed_tokens"] > 200
    assert chat_server.http.post("/api/chat", json=body | {"truncate": False}).status_code == 400


def test_show(client):
    shown = client.show("smollm2")
    assert (shown.details.quantization_level, shown.details.parameter_size) == ("Q8_0", "134.52M")
    with pytest.raises(ollama.ResponseError) as raised:
        client.show("absent")
    assert raised.value.status_code == 404


@pytest.mark.skipif(not shutil.which("ollama"), reason="the ollama command is not installed")
def test_ollama_command(chat_server, client, tmp_path):
    def command(*arguments):
        env = clean_environment(OLLAMA_HOST=chat_server.url, OLLAMA_NO_CLOUD=1, HOME=tmp_path)
        result = subprocess.run(
            ["ollama", *arguments],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert "Paris" in command("run", "brief", FRANCE[0]["content"])
    assert re.search(r"smollm2:latest +[0-9a-f]{12} +14\d MB", command("list"))
    assert re.search(r"brief:latest .* 100% CPU +128 +4 minutes from now", command("ps"))
    assert "Q8_0" in command("show", "brief")
    command("stop", "brief")
    assert "brief" not in command("ps")
