"""Finds signs that a key was meant to be set and is not, which would leave the server open."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping

from gateway.errors import YardError
from gateway.settings.env_file import Value


def signs(
    name: str, spellings: Collection[str], layer: Mapping[str, Value], where: str
) -> Iterator[YardError | str]:
    """What in `layer` looks like an attempt to set the key `name`, given that nothing does set it.

    `where` is empty for the environment, whose variables without a prefix may be any program's.
    A text is only a warning.
    """
    for variable, value in layer.items():
        if variable in spellings:
            if where and not value.text.strip() and not value.is_placeholder:
                cause = f"{variable}{where} is empty, so the server would not ask for that key"
                yield YardError("invalid_request", cause, "Give it a key, or remove it to run without one")
        elif value.text and _resembles(variable, name, is_in_file=bool(where)):
            # A file may be shared with another program, which may well call its own key APIKEY.
            if re.fullmatch(r"(?!LLAMAYARD|LOCALAI)[A-Z_]+", variable):
                yield f"{variable}{where} is not a setting, so the server starts without {name}"
                continue
            cause = f"{variable!a}{where} is not a setting, and the server would start without {name}"
            yield YardError("invalid_request", cause, f"Write {name}=KEY, or remove it")
        # Not the end of a longer name, nor a part of a URL's query.
        elif where and re.search(rf"(?<![?&_])(LLAMAYARD_|LOCALAI_)?{name}S?\s*=", value.text):
            cause = f"{name} has become part of the value of {variable}{where}"
            yield YardError("invalid_request", cause, "Put it on its own line, and close every quote")


def _resembles(variable: str, name: str, is_in_file: bool) -> bool:
    letters = re.sub("[^A-Z]", "", variable.upper().removeprefix("$ENV:"))
    bare, wanted = re.sub("^(LLAMAYARD|LOCALAI)", "", letters), name.replace("_", "")
    if bare == letters and not is_in_file:
        return False
    # API_KEY_FILE is how many images take a Docker secret.
    stem = bare.removesuffix("FILE").removesuffix("S")
    if bare != letters:
        return bool(difflib.get_close_matches(stem, [wanted], cutoff=0.8))
    # Only the same letters, since a file may hold another project's APP_KEY.
    return sorted(stem) == sorted(wanted)
