"""What a service runs: `llamayard serve` as it would run in this shell, with no secret in the unit."""

import math
import os
import pwd
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from gateway.address import is_loopback
from gateway.environment import is_secret
from gateway.errors import YardError
from gateway.keys.keyring import Keyring
from gateway.keys.store import KeyStore
from gateway.settings import Settings, sources

# After the grace period, the server still sends the last errors and stops its workers.
STOP_MARGIN_S: Final = 30
# A service does not inherit the shell's environment. Besides the settings, these change what a server does.
_CARRIED: Final = re.compile(
    r"(CUDA|HIP|ROCR|HSA|GGML|HF|RAY)_\w+|XDG_(CONFIG|STATE|CACHE)_HOME|OLLAMA_MODELS|LD_LIBRARY_PATH|PYTHONPATH"
    r"|SSL_CERT_(FILE|DIR)|(?i:(https?|all|no)_proxy)"
)
_KEYS: Final = ("API_KEY", "API_KEYS", "ADMIN_KEY")


@dataclass(frozen=True)
class Definition:
    command: tuple[str, ...]
    folder: Path
    environment: Mapping[str, str]
    user: str
    stop_timeout_s: int


def define(
    settings: Settings, flags: Mapping[str, str], models: Sequence[str]
) -> tuple[Definition, list[str]]:
    """The definition, and warnings. Raises YardError if the service would not ask for the same keys."""
    warnings, environment = [], {}
    for name, value in sorted(sources.own_variables().items()):
        setting = _setting_of(name)
        if not value or setting in _KEYS or not (setting or _CARRIED.fullmatch(name)):
            continue
        if _holds_secret(setting or name, value):
            warnings.append(f"{name} looks like a secret, so the unit leaves it out. Put it in {_files()}")
        else:
            environment[name] = value
    flags = {name: value for name, value in flags.items() if name not in _KEYS}
    for name, value in (*flags.items(), *(("MODELS", model) for model in models)):
        if _holds_secret(name, value):
            cause = f"{name} holds a password or a token, and every user can read a service's command"
            raise YardError("invalid_request", cause, f"Set {name} in {_files()}")
    _check_keys(settings, flags, environment)
    if (
        not is_loopback(settings.address[0])
        and not Keyring(settings, KeyStore(settings.state_path)).requires_key
    ):
        warnings.append(f"the server is open to the network with no API key. Set API_KEY in {_files()}")
    if os.geteuid() == 0 and os.environ.get("SUDO_USER"):
        warnings.append("the server will run as root. Leave out sudo to run it as yourself")
    command = (
        *(sys.executable, "-P", "-m", "gateway", "serve"),
        *(f"{sources.flag_of(name)}={value}" for name, value in flags.items()),
        *(("--", *models) if models else ()),
    )
    for text in (*command, str(Path.cwd()), *environment.values()):
        if re.search(r"[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]", text):
            cause = f"A unit cannot hold the control characters or bytes in {text[:80]!r}"
            raise YardError("invalid_request", cause, "Remove them")
    stop_timeout_s = math.ceil(settings.shutdown_grace_s) + STOP_MARGIN_S
    return Definition(command, Path.cwd(), environment, _user_name(), stop_timeout_s), warnings


def _check_keys(settings: Settings, flags: Mapping[str, str], environment: Mapping[str, str]) -> None:
    """Read the settings as the service will, which also finds a file that needs a variable of this shell."""
    try:
        theirs, _ = sources.read(
            sources.Sources(flags, {"HOME": str(Path.home()), **environment}, Path.cwd())
        )
    except YardError as error:
        cause = f"A service does not have this shell's variables, and without them {error.cause}"
        raise YardError(error.code, cause, "Write the value out in the file") from None
    for name, here, there in (
        ("API_KEY", settings.api_keys, theirs.api_keys),
        ("ADMIN_KEY", settings.admin_keys, theirs.admin_keys),
    ):
        if here != there:
            cause = (
                f"{name} comes from a flag or this shell, and a unit, which others can read, holds no keys"
            )
            raise YardError("invalid_request", cause, f"Set it in {_files()}, and run this again")


def _setting_of(variable: str) -> str | None:
    names = (variable.removeprefix(prefix) for prefix in sources.PREFIXES)
    return next((name for name in names if name in sources.NAMES), None)


def _holds_secret(name: str, value: str) -> bool:
    # TLS_KEY and RAY_AUTH_MODE only sound like secrets. A URL's query may hold a token.
    is_harmless = name in ("TLS_KEY", "RAY_AUTH_MODE")
    return not is_harmless and (is_secret(name, value) or bool(re.search(r"://\S+\?\w+=", value)))


def _files() -> str:
    return f"{Path.cwd() / '.env'} or {sources.user_file({'HOME': str(Path.home()), **os.environ})}"


def _user_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())
