import json
import re

import pytest
from click.shell_completion import ShellComplete
from click.testing import CliRunner

from gateway.cli import main
from tests.support.server import Server
from tests.support.tiny_models import write_tiny_model

SYSTEM = "Be brief.\x1b[2J\nBe kind.\nBe right."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("show"))
    write_tiny_model(server.models / "w.gguf")
    config = {"parameters": {"model": "w.gguf", "temperature": 0.25}, "stopwords": ["the end"]}
    server.add_model("tiny", system_prompt=SYSTEM, **config)
    server.add_scripted("other")
    yield server.start()
    server.stop()


def run(server, *arguments):
    return CliRunner().invoke(
        main, [*arguments, "--address", f"127.0.0.1:{server.port}"], catch_exceptions=False
    )


def test_the_summary_has_ollamas_sections(server):
    shown = run(server, "show", "tiny:latest").stdout
    assert re.findall(r"(?m)^  (\w+)$", shown) == ["Model", "Capabilities", "Parameters", "System"]
    for row in ("architecture +llama", "completion", "temperature +0.25", 'stop +"the end"', r"Be kind\."):
        assert re.search(rf"(?m)^    {row}$", shown)
    assert "\x1b" not in shown
    assert "Be right." not in shown
    assert "llama.block_count" in run(server, "show", "-v", "tiny").stdout
    assert server.workers() == []


def test_one_part_can_be_printed(server):
    assert run(server, "show", "tiny", "--system").stdout == SYSTEM.replace("\x1b", "\\x1b") + "\n"
    assert run(server, "show", "tiny", "--modelfile").stdout.startswith("FROM w.gguf\n")
    assert json.loads(run(server, "show", "tiny", "--json").stdout)["system"] == SYSTEM
    assert run(server, "show", "tiny", "--system", "--template").exit_code == 2
    missing = run(server, "show", "nonesuch")
    assert (missing.exit_code, "nonesuch" in missing.stderr) == (1, True)


def test_show_needs_no_running_server(server):
    assert "architecture" in server.cli("show", "tiny", "--models-path", server.models).stdout


def test_list_takes_the_start_of_a_name(server):
    def names(*prefix):
        return [line.split()[0] for line in run(server, "list", *prefix).stdout.splitlines()]

    assert names() == ["NAME", "other", "tiny"]
    assert names("TI") == names("tiny:latest") == ["NAME", "tiny"]
    assert names("x") == ["NAME"]


def test_completion_asks_the_running_server(server):
    items = ShellComplete(main, {}, "llamayard", "").get_completions(
        ["stop", "--address", f":{server.port}"], ""
    )
    assert [item.value for item in items] == ["other", "tiny"]
