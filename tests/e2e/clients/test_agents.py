"""Each real agent, started by `launch`, reads a file, edits it and answers. `-rP` shows the token counts."""

import itertools
import json
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import yaml

from benchmarks.cluster import network
from gateway.keys.keyring import Keyring
from gateway.settings import Settings
from tests.support import agents, llama_source
from tests.support.server import LLAMAYARD

pytestmark = pytest.mark.skipif(not agents.can_run(), reason="needs npm, `ip` and Linux user namespaces")

BACKEND = f"scripted:{Path(agents.__file__).with_name('scripted_model.py')}:ScriptedModel"
TASK = "Change the colour in note.txt to blue."
ANSWER = "The note now says blue."
# What a step may compute again, beyond its new tokens.
MAX_REPEATED_TOKENS = 64
# Longer than that, so that a thought which is dropped from the history fails the test.
THOUGHT = "I should look at what I have, and then take the next step with care. " * 5 + "Go."
# The edit is longer too, for an agent or a dialect that rewrites a call.
NEW_COLOUR = "blue" + ", as the sky is on a clear day" * 10
OUR_KEY, VENDOR_KEY = "our-key", "sk-ant-api03-vendor-key"
ELSEWHERE = "http://127.0.0.1:9"


def xml_call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def json_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def after_thought(*replies):
    return [f"<think>\n{THOUGHT}\n</think>\n\n{reply}" for reply in replies]


@dataclass
class Machine:
    """A user's home, project and models. The user has set the agent up for its vendor."""

    folder: Path
    configs: dict = field(default_factory=dict)

    def __post_init__(self):
        self.home, self.project, self.models = (self.folder / name for name in ("home", "project", "models"))
        for folder in (self.home, self.project, self.models):
            folder.mkdir()
        self.note = self.project / "note.txt"
        self.note.write_text("colour: red\n")

    def configure(self, path, text):
        (file := self.home / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        self.configs[file] = text

    def add_model(self, vocabulary, template, replies):
        script = {
            "vocabulary": str(llama_source.vocabulary_file(vocabulary)),
            "template": llama_source.chat_template(template),
            "replies": replies,
            "record": str(self.folder / "steps.jsonl"),
        }
        (path := self.folder / "script.json").write_text(json.dumps(script))
        # The least that a model with weights gets by default, where it fits.
        config = {
            "name": "coder",
            "backend": "scripted",
            "context_size": 32768,
            "options": [f"script:{path}"],
        }
        (self.models / "coder.yaml").write_text(yaml.safe_dump(config))
        self.replies = replies

    def launch(self, name, *arguments, **variables):
        """Run the loop, check all that holds for every agent, and return the steps that the model saw."""
        environment = {
            "PATH": f"{agents.installed(name)}:{network.PATH}",
            "HOME": self.home,
            "MODELS_PATH": self.models,
            "STATE_PATH": self.folder / "state",
            "PYTHON_BACKENDS": BACKEND,
            "LOG_JSON": "true",
            "API_KEY": OUR_KEY,
            # An admin key wins over an API key, so a request that carried this one would get its cache scope.
            "ADMIN_KEY": VENDOR_KEY,
            "HTTP_PROXY": ELSEWHERE,
            **variables,
        }
        result = subprocess.run(
            [*agents.OFFLINE, *LLAMAYARD, "launch", name, "--", *arguments],
            cwd=self.project,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        log = (self.folder / "state" / "launch.log").read_text()
        assert result.returncode == 0, result.stdout + result.stderr + log
        assert ANSWER in result.stdout, result.stdout + result.stderr + log
        assert self.note.read_text() == f"colour: {NEW_COLOUR}\n"
        assert {file: file.read_text() for file in self.configs} == self.configs

        entries = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
        self.requests = [entry for entry in entries if entry["message"] == "request"]
        assert {request["status"] for request in self.requests} == {200}, log
        steps = [json.loads(line) for line in (self.folder / "steps.jsonl").read_text().splitlines()]
        assert len(steps) == len(self.replies)
        assert "colour: red" in steps[1]["text"]
        assert {step["cache_scope"] for step in steps} == {scope_of(OUR_KEY)}
        check_prompts_grow(steps)
        return steps


def scope_of(key):
    return Keyring(Settings(api_keys=(key,))).identify([key.encode()]).scope


def shared_length(first, second):
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def check_prompts_grow(steps):
    print(f"first prompt: {len(steps[0]['prompt'])} tokens")
    for before, step in itertools.pairwise(steps):
        held = before["prompt"] + before["reply"]
        cached = shared_length(held, step["prompt"])
        print(f"computed: {len(step['prompt']) - cached}, held but lost: {len(held) - cached}")
        same = shared_length(before["text"], step["text"])
        assert len(held) - cached <= MAX_REPEATED_TOKENS, step["text"][max(same - 200, 0) :][:2000]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_claude_code(machine):
    variables = {"ANTHROPIC_API_KEY": VENDOR_KEY, "ANTHROPIC_BASE_URL": ELSEWHERE}
    settings = {"env": variables, "apiKeyHelper": f"echo {VENDOR_KEY}", "model": "vendor-model"}
    machine.configure(".claude/settings.json", json.dumps(settings))
    (machine.home / ".claude.json").write_text(json.dumps({"primaryApiKey": VENDOR_KEY}))
    replies = after_thought(
        xml_call("Read", file_path=machine.note),
        xml_call("ToolSearch", query="select:WebFetch", max_results=1),
        xml_call("Edit", file_path=machine.note, old_string="red", new_string=NEW_COLOUR),
        ANSWER,
    )
    machine.add_model("qwen35", "Qwen3.5-4B", replies)

    steps = machine.launch("claude", "-p", TASK, "--permission-mode", "acceptEdits", **variables)

    # The model learns of the tool that it searched for.
    assert steps[2]["text"].count("WebFetch") > steps[1]["text"].count("WebFetch") + 1


def test_codex(machine):
    machine.configure(".codex/config.toml", 'model = "gpt-5.5"\nmodel_provider = "openai"\n')
    patch = (
        f"*** Begin Patch\n*** Update File: note.txt\n@@\n-colour: red\n+colour: {NEW_COLOUR}\n*** End Patch"
    )
    replies = after_thought(
        json_call("exec_command", cmd="cat note.txt"),
        json_call("get_goal"),
        json_call("exec_command", cmd=f"apply_patch <<'END'\n{patch}\nEND"),
        ANSWER,
    )
    machine.add_model("qwen2", "Qwen-Qwen3-0.6B", replies)

    # A `-c` after the subcommand must not displace those that `launch` puts before it.
    options = ("--skip-git-repo-check", "-c", 'sandbox_mode="workspace-write"')
    steps = machine.launch(
        "codex", "exec", *options, TASK, OPENAI_API_KEY=VENDOR_KEY, CODEX_API_KEY=VENDOR_KEY
    )

    # These are in namespaces, and Codex runs one only if the call names its namespace.
    assert {"get_goal", "spawn_agent", "request_user_input"} <= set(steps[0]["tools"])
    assert "unsupported call" not in steps[-1]["text"]


def test_opencode(machine):
    config = {"$schema": "https://opencode.ai/config.json", "model": "anthropic/claude-opus-4-1"}
    machine.configure(".config/opencode/opencode.json", json.dumps(config))
    replies = [
        xml_call("read", filePath=machine.note),
        xml_call("edit", filePath=machine.note, oldString="red", newString=NEW_COLOUR),
        ANSWER,
    ]
    machine.add_model("qwen2", "Qwen3-Coder", replies)

    machine.launch("opencode", "run", TASK, OPENAI_API_KEY=VENDOR_KEY, ANTHROPIC_API_KEY=VENDOR_KEY)

    # Its small model, which writes the chat's title, is ours too.
    assert sum(request["path"] == "/v1/chat/completions" for request in machine.requests) == len(replies) + 1
