"""The variables and arguments that point each coding agent at a server, for one run."""

import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from gateway.errors import YardError

PROVIDER: Final = "llamayard"
# Not LLAMAYARD_*, which would be read as a setting by any `llamayard` that the agent runs.
KEY_VARIABLE: Final = "YARD_API_KEY"
# Agents refuse to start without a key, and a server that has none accepts any.
ANY_KEY: Final = "none"
# A long prompt takes many minutes on a CPU, and the server's own deadlines end a request that is stuck.
TIMEOUT_MS: Final = 3_600_000
MAX_OUTPUT_TOKENS: Final = 32_000
# Claude Code keeps this much of its window free, besides the room for a reply, and has no setting for it.
# Unless the window makes up for that, a context of 32,768 is compacted after every step.
CLAUDE_BUFFER_TOKENS: Final = 13_000


@dataclass(frozen=True)
class Target:
    """The server and the model that an agent is to use."""

    url: str
    model: str
    context_size: int
    has_vision: bool

    @property
    def output_tokens(self) -> int:
        """Agents reserve this much of the context for a reply, and compact the chat when the rest is full."""
        return min(self.context_size // 4, MAX_OUTPUT_TOKENS)


@dataclass(frozen=True)
class Setup:
    variables: Mapping[str, str]
    arguments: Sequence[str] = ()


@dataclass(frozen=True)
class Agent:
    title: str
    npm_package: str
    # Room for its first prompt, a reply, and some work between two compactions.
    min_context_size: int
    setup: Callable[[Target], Setup]
    key_variable: str = KEY_VARIABLE
    # Patterns of the user's variables that would send a vendor's key to us, or the requests elsewhere.
    removed_variables: Sequence[str] = ()

    def check_context(self, model: str, size: int | None) -> None:
        if not size:
            cause = f"The server does not know the context size of {model!r}"
            raise YardError("invalid_request", cause, "Set `context_size` in the model's config")
        if size < self.min_context_size:
            raise YardError(
                "context_length_exceeded",
                f"{self.title} needs a context of {self.min_context_size} tokens, but {model!r} has {size}",
                f"Set `context_size: {self.min_context_size}` or more in its config, if it was trained for "
                "that many, or use another model",
            )

    def script(self, variables: Mapping[str, str], command: Sequence[str], needs_key: bool) -> str:
        """The set-up as shell commands, which read the key from $API_KEY."""
        key = '"$API_KEY"' if needs_key else ANY_KEY
        exports = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
        return "\n".join([*exports, f"export {self.key_variable}={key}", shlex.join(command)])


def _claude(target: Target) -> Setup:
    tiers = (f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU"))
    timeouts = ("API_TIMEOUT_MS", "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS")
    return Setup(
        {
            "ANTHROPIC_BASE_URL": target.url,
            # Without this, a URL or a key in the user's settings.json wins over these variables.
            "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
            **dict.fromkeys(("ANTHROPIC_MODEL", *tiers, "CLAUDE_CODE_SUBAGENT_MODEL"), target.model),
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context_size + CLAUDE_BUFFER_TOKENS),
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.output_tokens),
            **dict.fromkeys(timeouts, str(TIMEOUT_MS)),
            # That line opens the prompt and differs between chats, so they could share no prefix.
            "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        },
        # Auto mode would have the model vet commands, with a second prompt of 31,000 tokens.
        ["--settings", json.dumps({"permissions": {"disableAutoMode": "disable"}})],
    )


def _codex(target: Target) -> Setup:
    provider = f"model_providers.{PROVIDER}"
    models = ("model", "review_model", "memories.extract_model", "memories.consolidation_model")
    config = {
        "model_provider": PROVIDER,
        f"{provider}.name": PROVIDER,
        f"{provider}.base_url": f"{target.url}/v1",
        f"{provider}.wire_api": "responses",
        f"{provider}.env_key": KEY_VARIABLE,
        f"{provider}.stream_idle_timeout_ms": TIMEOUT_MS,
        **dict.fromkeys(models, target.model),
        "model_context_window": target.context_size,
        "model_auto_compact_token_limit": target.context_size - target.output_tokens,
        # This tool runs on OpenAI's servers.
        "web_search": "disabled",
        "analytics.enabled": False,
        "check_for_update_on_startup": False,
    }
    # These JSON values are TOML too.
    pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in config.items())
    return Setup({}, [word for pair in pairs for word in ("-c", pair)])


def _opencode(target: Target) -> Setup:
    model = {
        "limit": {"context": target.context_size, "output": target.output_tokens},
        "modalities": {"input": ["text", "image"] if target.has_vision else ["text"], "output": ["text"]},
    }
    options = {
        "baseURL": f"{target.url}/v1",
        "apiKey": f"{{env:{KEY_VARIABLE}}}",
        **dict.fromkeys(("headerTimeout", "chunkTimeout"), TIMEOUT_MS),
    }
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {target.model: model}}
    config = {
        "provider": {PROVIDER: provider},
        "enabled_providers": [PROVIDER],
        **dict.fromkeys(("model", "small_model"), f"{PROVIDER}/{target.model}"),
        "autoupdate": False,
    }
    return Setup({"OPENCODE_CONFIG_CONTENT": json.dumps(config), "OPENCODE_DISABLE_MODELS_FETCH": "1"})


# By the name of the agent's command.
AGENTS: Final = {
    "claude": Agent(
        "Claude Code",
        "@anthropic-ai/claude-code",
        32_768,
        _claude,
        key_variable="ANTHROPIC_AUTH_TOKEN",
        removed_variables=(
            *("ANTHROPIC_*", "CLAUDE_CODE_OAUTH_*", "CLAUDE_CODE_API_KEY_*"),
            *(
                f"CLAUDE_CODE_USE_{cloud}"
                for cloud in ("BEDROCK", "VERTEX", "FOUNDRY", "GATEWAY", "ANTHROPIC_*")
            ),
        ),
    ),
    "codex": Agent("Codex", "@openai/codex", 16_384, _codex),
    "opencode": Agent("OpenCode", "opencode-ai", 16_384, _opencode),
}
