"""Every setting, once: its name, parser, default and meaning."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from gateway.settings import values

T = TypeVar("T")
MIB = 1024**2


@dataclass(frozen=True)
class Row:
    """`name` gives the flag and the variables; `aliases` are LocalAI's other names for it."""

    name: str
    parse: Callable[[str], Any]
    help: str
    aliases: tuple[str, ...]


def setting(name: str, parse: Callable[[str], T], default: T, help: str, *aliases: str) -> T:
    return field(default_factory=lambda: default, metadata={"row": Row(name, parse, help, aliases)})


def _default_state_path() -> Path:
    return values.path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "llamayard"


# fmt: off
@dataclass(frozen=True)
class Settings:
    address: tuple[str, int] = setting("ADDRESS", values.address, ("127.0.0.1", 8080),
        "Where to listen, as HOST:PORT")
    models_path: Path = setting("MODELS_PATH", values.path, values.path("models"),
        "The folder of model configs and weights")
    state_path: Path = setting("STATE_PATH", values.path, _default_state_path(),
        "The folder of crash reports and the prompt cache")
    config_file: Path | None = setting("CONFIG_FILE", values.path, None,
        "A YAML list of more models", "MODELS_CONFIG_FILE")
    image_path: Path | None = setting("IMAGE_PATH", values.path, None,
        "The folder of generated images; by default under STATE_PATH")

    threads: int = setting("THREADS", values.count, 0,
        "CPU threads for a model that sets none; 0 follows the CPU quota")
    context_size: int = setting("CONTEXT_SIZE", values.integer, 0,
        "Context for a model that sets none; 0 follows the weights and the free memory")
    keep_alive_s: float = setting("KEEP_ALIVE", values.duration, 300.0,
        "How long an idle model stays loaded; negative is for ever", "WATCHDOG_IDLE_TIMEOUT")
    max_loaded_models: int = setting("MAX_LOADED_MODELS", values.count, 0,
        "Models loaded at once; 0 leaves it to memory", "MAX_ACTIVE_BACKENDS")
    load_to_memory: tuple[str, ...] = setting("LOAD_TO_MEMORY", values.words, (),
        "Models to load at the start")
    prompt_cache_ram_bytes: int = setting("PROMPT_CACHE_RAM", values.size, 256 * MIB,
        "RAM for saved prefixes in each worker; 0 is off")
    prompt_cache_disk_bytes: int = setting("PROMPT_CACHE_DISK", values.size, 4096 * MIB,
        "Disk for saved prefixes, which hold prompts; 0 is off")

    load_timeout_s: float = setting("LOAD_TIMEOUT", values.deadline, 120.0,
        "How long a load may make no progress")
    stall_timeout_s: float = setting("STALL_TIMEOUT", values.deadline, 120.0,
        "How long a busy worker may finish no step", "WATCHDOG_BUSY_TIMEOUT")
    queue_timeout_s: float = setting("QUEUE_TIMEOUT", values.deadline, 600.0,
        "How long a request may wait for its turn")
    swap_wait_s: float = setting("SWAP_WAIT", values.deadline, 30.0,
        "How long a busy model may take new requests while another waits for its room")
    crash_cooldown_s: float = setting("CRASH_COOLDOWN", values.deadline, 60.0,
        "How long a model in a crash loop fails fast")
    client_timeout_s: float = setting("CLIENT_TIMEOUT", values.deadline, 60.0,
        "How long a client may neither send its body nor read its reply")
    shutdown_grace_s: float = setting("SHUTDOWN_GRACE", values.deadline, 20.0,
        "How long requests may run on after SIGTERM")
    max_queue: int = setting("MAX_QUEUE", values.count, 512,
        "Requests that may wait before the next gets 429")
    upload_limit_bytes: int = setting("UPLOAD_LIMIT", values.size, 15 * MIB,
        "The largest request body")
    max_image_pixels: int = setting("MAX_IMAGE_PIXELS", values.count, 25_000_000,
        "The largest picture in a request")

    api_keys: tuple[str, ...] = setting("API_KEY", values.words, (),
        "Keys that clients must send, separated by commas", "API_KEYS")
    admin_keys: tuple[str, ...] = setting("ADMIN_KEY", values.words, (),
        "Keys that management routes require")
    cors: bool = setting("CORS", values.boolean, False,
        "Let web pages call the API")
    cors_allow_origins: tuple[str, ...] = setting("CORS_ALLOW_ORIGINS", values.words, (),
        "The pages that may; with CORS on and none listed, any")
    allowed_hosts: tuple[str, ...] = setting("ALLOWED_HOSTS", values.words, (),
        "More Host names to answer to on a loopback address")
    allowed_fetch_hosts: tuple[str, ...] = setting("ALLOWED_FETCH_HOSTS", values.words, (),
        "Private hosts that URLs sent over the API may reach; `file` allows local files")
    allow_image_urls: bool = setting("ALLOW_IMAGE_URLS", values.boolean, False,
        "Fetch http and https pictures named in requests")

    galleries: tuple[dict[str, Any], ...] = setting("GALLERIES", values.json_objects, (),
        "A JSON list of galleries, each with a name and a url")
    preload_models: tuple[dict[str, Any], ...] = setting("PRELOAD_MODELS", values.json_objects, (),
        "A JSON list of gallery entries to install at the start")
    preload_models_config: Path | None = setting("PRELOAD_MODELS_CONFIG", values.path, None,
        "The same list, as a YAML file")
    models: tuple[str, ...] = setting("MODELS", values.words, (),
        "Gallery ids or URIs to install at the start")
    github_mirror: str = setting("GITHUB_MIRROR", str, "",
        "A host that stands in for raw.githubusercontent.com and github.com")
    download_timeout_s: float = setting("DOWNLOAD_TIMEOUT", values.deadline, 60.0,
        "How long a download may receive nothing")
    autoload_galleries: bool = setting("AUTOLOAD_GALLERIES", values.boolean, False,
        "Install a gallery model when a request names it")
    disable_gallery_endpoint: bool = setting("DISABLE_GALLERY_ENDPOINT", values.boolean, False,
        "Refuse to install or delete models over the API")
    disable_webui: bool = setting("DISABLE_WEBUI", values.boolean, False,
        "Serve no dashboard")

    python_backends: dict[str, str] = setting("PYTHON_BACKENDS", values.named_targets, {},
        "Your own backends, each name:/path/file.py:Class")
    external_grpc_backends: dict[str, str] = setting("EXTERNAL_GRPC_BACKENDS", values.named_targets, {},
        "LocalAI gRPC backends, each name:host:port or name:/path/program")
    ray_address: str = setting("RAY_ADDRESS", str, "",
        "Start workers on this Ray cluster")

    debug: bool = setting("DEBUG", values.boolean, False,
        "Log more, the workers' output included")
    log_json: bool = setting("LOG_JSON", values.boolean, False,
        "Log one JSON object a line")
# fmt: on
