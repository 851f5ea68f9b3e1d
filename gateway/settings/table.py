"""Every setting, once: its name, parser, default and meaning."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from gateway.settings import http_backends, values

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
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "llamayard").expanduser().absolute()


# fmt: off
@dataclass(frozen=True)
class Settings:
    address: tuple[str, int] = setting("ADDRESS", values.address, ("127.0.0.1", 8080),
        "The address to listen on, as HOST:PORT")
    models_path: Path = setting("MODELS_PATH", values.path, values.path("models"),
        "The folder that holds model configs and weights")
    state_path: Path = setting("STATE_PATH", values.path, _default_state_path(),
        "The folder that holds named keys, usage, crash reports and the prompt cache")
    config_file: Path | None = setting("CONFIG_FILE", values.path, None,
        "A YAML file with a list of further model configs", "MODELS_CONFIG_FILE")
    image_path: Path | None = setting("IMAGE_PATH", values.path, None,
        "The folder that holds generated images. By default it is under STATE_PATH")

    threads: int = setting("THREADS", values.count, 0,
        "The most CPU threads for a model whose config sets none. With 0, it follows the CPU quota")
    context_size: int = setting("CONTEXT_SIZE", values.integer, 0,
        "The context size for a model whose config sets none. With 0, it depends on the model's trained "
        "length and the free memory")
    keep_alive_s: float = setting("KEEP_ALIVE", values.duration, 300.0,
        "How long an idle model stays loaded. A negative value keeps it loaded indefinitely",
        "WATCHDOG_IDLE_TIMEOUT")
    max_loaded_models: int = setting("MAX_LOADED_MODELS", values.count, 0,
        "How many models may be loaded at once. With 0, only memory limits them", "MAX_ACTIVE_BACKENDS")
    load_to_memory: tuple[str, ...] = setting("LOAD_TO_MEMORY", values.words, (),
        "The models to load when the server starts")
    prompt_cache_ram_bytes: int | None = setting("PROMPT_CACHE_RAM", values.size, None,
        "How much RAM each worker may use for cached prefixes outside its KV cache. 0 switches this off. "
        "Unset, it is 256MiB, or up to 8GiB for a recurrent, hybrid or sliding-window model")
    prompt_cache_disk_bytes: int = setting("PROMPT_CACHE_DISK", values.size, 4096 * MIB,
        "How much disk space cached prefixes may use. These files contain prompts. 0 switches this off")

    load_timeout_s: float = setting("LOAD_TIMEOUT", values.deadline, 120.0,
        "How long a loading model may make no progress before its worker is killed")
    stall_timeout_s: float = setting("STALL_TIMEOUT", values.deadline, 120.0,
        "How long a busy worker may go without finishing a step before it is killed", "WATCHDOG_BUSY_TIMEOUT")
    queue_timeout_s: float = setting("QUEUE_TIMEOUT", values.deadline, 600.0,
        "How long a request may wait in the queue")
    open_stream_after_s: float = setting("OPEN_STREAM_AFTER", values.duration, 0.0,
        "How long a streaming request may wait for a load or a slot before its stream is opened anyway, "
        "so that a proxy does not time out. A later refusal is then an error event, not an HTTP status. 0 "
        "switches this off")
    swap_wait_s: float = setting("SWAP_WAIT", values.deadline, 30.0,
        "How long a busy model may go on accepting requests while another model waits to be loaded in its "
        "place")
    crash_cooldown_s: float = setting("CRASH_COOLDOWN", values.deadline, 60.0,
        "How long requests for a model in a crash loop fail immediately, before the server tries the "
        "model again")
    client_timeout_s: float = setting("CLIENT_TIMEOUT", values.deadline, 60.0,
        "How long a client may go without sending its request body or reading its reply")
    shutdown_grace_s: float = setting("SHUTDOWN_GRACE", values.deadline, 20.0,
        "How long requests may go on after the server receives SIGTERM")
    max_queue: int = setting("MAX_QUEUE", values.count, 512,
        "How many requests may wait in the queue. Further ones get 429")
    max_queue_bytes: int = setting("MAX_QUEUE_BYTES", values.size, 64 * MIB,
        "How large the bodies of the waiting requests may be in all. Further ones get 429")
    upload_limit_bytes: int = setting("UPLOAD_LIMIT", values.size, 15 * MIB,
        "The maximum size of a request body")
    audio_upload_limit_bytes: int = setting("AUDIO_UPLOAD_LIMIT", values.size, 100 * MIB,
        "The maximum size of a request that uploads audio. Unset, it is UPLOAD_LIMIT if that is set, and "
        "otherwise 100MiB")
    max_image_pixels: int = setting("MAX_IMAGE_PIXELS", values.count, 25_000_000,
        "The maximum number of pixels of an image in a request")

    api_keys: tuple[str, ...] = setting("API_KEY", values.keys, (),
        "A comma-separated list of keys, one of which every client must send", "API_KEYS")
    admin_keys: tuple[str, ...] = setting("ADMIN_KEY", values.keys, (),
        "A comma-separated list of keys, one of which the management routes require")
    tls_cert: Path | None = setting("TLS_CERT", values.path, None,
        "The server's certificate chain, in PEM format. With it, the server speaks only HTTPS")
    tls_key: Path | None = setting("TLS_KEY", values.path, None,
        "The certificate's private key, unless the file in TLS_CERT holds it")
    cors: bool = setting("CORS", values.boolean, False,
        "Lets web pages from other origins call the API")
    cors_allow_origins: tuple[str, ...] = setting("CORS_ALLOW_ORIGINS", values.words, (),
        "The origins that may call the API when CORS is on. If the list is empty, any origin may")
    allowed_hosts: tuple[str, ...] = setting("ALLOWED_HOSTS", values.words, (),
        "Further names that the server accepts in the Host header")
    allowed_fetch_hosts: tuple[str, ...] = setting("ALLOWED_FETCH_HOSTS", values.words, (),
        "Private hosts that a URL sent over the API may point to. The word file allows local files")
    allow_image_urls: bool = setting("ALLOW_IMAGE_URLS", values.boolean, False,
        "Lets the server fetch images from http and https URLs in requests")

    galleries: tuple[dict[str, Any], ...] = setting("GALLERIES", values.json_objects, (),
        "A JSON list of galleries, each with a name and a url")
    preload_models: tuple[dict[str, Any], ...] = setting("PRELOAD_MODELS", values.json_objects, (),
        "A JSON list of gallery entries to install when the server starts")
    preload_models_config: Path | None = setting("PRELOAD_MODELS_CONFIG", values.path, None,
        "A YAML file that holds the same kind of list")
    models: tuple[str, ...] = setting("MODELS", values.words, (),
        "Gallery ids or URIs to install when the server starts")
    github_mirror: str = setting("GITHUB_MIRROR", str, "",
        "A host to use in place of raw.githubusercontent.com and github.com")
    download_timeout_s: float = setting("DOWNLOAD_TIMEOUT", values.deadline, 60.0,
        "How long a download may go without receiving data")
    autoload_galleries: bool = setting("AUTOLOAD_GALLERIES", values.boolean, False,
        "Installs a gallery model when a request asks for it")
    disable_gallery_endpoint: bool = setting("DISABLE_GALLERY_ENDPOINT", values.boolean, False,
        "Rejects API requests that install or delete models")
    disable_webui: bool = setting("DISABLE_WEBUI", values.boolean, False,
        "Switches the dashboard off")

    python_backends: dict[str, str] = setting("PYTHON_BACKENDS", values.named_targets, {},
        "A list of your own backends, each as name:/path/file.py:Class")
    external_grpc_backends: dict[str, str] = setting("EXTERNAL_GRPC_BACKENDS", values.named_targets, {},
        "A list of LocalAI gRPC backends, each as name:host:port or name:/path/program")
    external_http_backends: dict[str, http_backends.HttpTarget] = setting("EXTERNAL_HTTP_BACKENDS",
        http_backends.targets, {},
        "A list of OpenAI-compatible servers, each as name:URL or as name:program with any arguments")
    external_http_keys: dict[str, str] = setting("EXTERNAL_HTTP_KEYS", http_backends.keys, {},
        "A list of the API keys of those servers, each as name:key")
    ray_address: str = setting("RAY_ADDRESS", str, "",
        "The address of a Ray cluster on which to start workers")

    debug: bool = setting("DEBUG", values.boolean, False,
        "Logs more detail, including the workers' output")
    log_json: bool = setting("LOG_JSON", values.boolean, False,
        "Writes each log line as a JSON object")
# fmt: on
