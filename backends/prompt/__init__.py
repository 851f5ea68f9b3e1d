"""Requests to prompts, and generated tokens to replies. Pure Python.

Names load on first use, since the gateway imports this package only to check configs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from backends.prompt.contract import Picture as Picture
    from backends.prompt.contract import PictureCost as PictureCost
    from backends.prompt.contract import Prompt as Prompt
    from backends.prompt.contract import ReplyReader as ReplyReader
    from backends.prompt.contract import Vocabulary as Vocabulary
    from backends.prompt.function_keys import honoured_function_keys as honoured_function_keys
    from backends.prompt.gotemplate import check_template as check_template
    from backends.prompt.prompter import Prompter as Prompter
    from backends.prompt.text import TextReader as TextReader
    from backends.prompt.text import render_text as render_text

_HOMES: Final = {
    **dict.fromkeys(("Picture", "PictureCost", "Prompt", "ReplyReader", "Vocabulary"), "contract"),
    "honoured_function_keys": "function_keys",
    "check_template": "gotemplate",
    "Prompter": "prompter",
    "TextReader": "text",
    "render_text": "text",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
