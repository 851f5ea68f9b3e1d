"""Parsers for EXTERNAL_HTTP_BACKENDS and EXTERNAL_HTTP_KEYS. No error quotes a value: it may hold a key."""

import re
import shlex
from dataclasses import dataclass
from typing import Final
from urllib.parse import urlsplit

from gateway.settings import values

_NAME: Final = re.compile(r"\w[\w.+-]{0,63}")
_ROUTE: Final = re.compile(r"/(chat/completions|completions|embeddings|models)$")
_EXAMPLE: Final = "such as vllm:http://host:8000/v1"


@dataclass(frozen=True)
class HttpTarget:
    """Either the base URL of a running server, or the command that starts one."""

    url: str = ""
    command: tuple[str, ...] = ()


def targets(text: str) -> dict[str, HttpTarget]:
    found = {}
    for name, target in _named(text, f"name:URL or name:program, {_EXAMPLE}").items():
        if re.match(r"\w+://", target):
            found[name] = HttpTarget(url=_base_url(name, target))
        elif re.fullmatch(r"(//)?([\w.-]+|\[[\w:.]+]):\d+(/\S*)?|//.*|\d+(/\S*)?", target):
            raise ValueError(f"expected a name and then a URL with http:// or https://, {_EXAMPLE}")
        else:
            found[name] = HttpTarget(command=_command(name, target))
    return found


def keys(text: str) -> dict[str, str]:
    found = _named(text, "name:key")
    if not all(re.fullmatch(r"[!-~]+", key) for key in found.values()):
        raise ValueError("expected keys of ASCII characters, without spaces")
    return found


def _named(text: str, shape: str) -> dict[str, str]:
    pairs = [[part.strip() for part in word.partition(":")] for word in values.words(text)]
    if not all(_NAME.fullmatch(name) and value for name, _, value in pairs):
        raise ValueError(f'expected a comma-separated list of {shape}. If one has a comma, write ["…", "…"]')
    found = {name.lower(): value for name, _, value in pairs}
    if len(found) < len(pairs):
        raise ValueError("expected each name only once")
    return found


def _base_url(name: str, text: str) -> str:
    try:
        url = urlsplit(text)
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not text.isprintable() or " " in text:
        raise ValueError(f"expected an http:// or https:// URL for {name}, {_EXAMPLE}")
    if "@" in url.netloc or url.query or url.fragment:
        raise ValueError(
            f"expected a URL without a password or query; put {name}'s key in EXTERNAL_HTTP_KEYS"
        )
    return f"{url.scheme}://{url.netloc}{_ROUTE.sub('', url.path.rstrip('/')) or '/v1'}"


def _command(name: str, text: str) -> tuple[str, ...]:
    try:
        program, *arguments = shlex.split(text)
    except ValueError:
        raise ValueError(f"expected a closing quote in the command of {name}") from None
    # Workers start in another folder. A bare name that is no file here is looked for on PATH.
    is_path = "/" in program or values.path(program).is_file()
    return (str(values.path(program)) if is_path else program, *arguments)
