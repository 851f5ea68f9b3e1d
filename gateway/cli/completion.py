"""Shell completion, and `llamayard completion`, which prints its script."""

import os
import re
from typing import Final

import click
from click.shell_completion import (
    BashComplete,
    CompletionItem,
    add_completion_class,
    get_completion_class,
    split_arg_string,
)

from gateway.cli.options import flags_in, with_host_and_port
from gateway.errors import YardError
from gateway.health import is_up
from gateway.settings import sources

VARIABLE: Final = "_LLAMAYARD_COMPLETE"
# The user's shell waits for the answer.
TIMEOUT_S: Final = 2.0

_BASH_SCRIPT: Final = """\
%(complete_func)s() {
    local line
    COMPREPLY=()
    while IFS= read -r line; do
        if [[ $line ]]; then COMPREPLY+=("$line"); fi
    done < <(COMMAND_LINE="${COMP_LINE:0:COMP_POINT}" CURRENT_WORD="$2" %(complete_var)s=bash_complete "$1")
}
complete -o default -F %(complete_func)s %(prog_name)s
"""


@add_completion_class
class Bash(BashComplete):
    """Bash splits words at a colon, so click's own script cannot complete a name such as `llama3:8b`."""

    source_template = _BASH_SCRIPT

    def source(self) -> str:
        return self.source_template % self.source_vars()

    def get_completion_args(self) -> tuple[list[str], str]:
        # The added letter makes an empty last word a word.
        _, *arguments, last = split_arg_string(os.environ.get("COMMAND_LINE", "llamayard ") + "x")
        return arguments, last.removesuffix("x")

    def complete(self) -> str:
        arguments, typed = self.get_completion_args()
        # Bash replaces only its own last word. With no answer, it completes a file name.
        its_word = re.sub(r"\\(.)", r"\1", os.environ.get("CURRENT_WORD", ""))
        value = typed.partition("=")[2] if typed.startswith("-") and "=" in typed else typed
        kept = max(0, len(value) - len(its_word))
        words = (item.value for item in self.get_completions(arguments, typed) if item.type == "plain")
        return "\n".join(re.sub(r"([^\w@%+=:,./-])", r"\\\1", word[kept:]) for word in words)


def model_names(context: click.Context, _: click.Parameter, typed: str) -> list[CompletionItem]:
    """The models that `ls` would list. A failure gives none, since a message would garble the line."""
    try:
        names = _installed(context)
    except (YardError, OSError):
        return []
    return [CompletionItem(name) for name in sorted(names) if name.startswith(typed) and name.isprintable()]


def _installed(context: click.Context) -> list[str]:
    flags = flags_in(context.params)
    settings, _ = sources.read(sources.of_this_process(flags), lambda _: None)
    settings = with_host_and_port(settings, context.params)
    if "MODELS_PATH" not in flags and is_up(settings.address, TIMEOUT_S):
        from gateway.cli.client import Client

        return [
            model["id"]
            for model in Client(settings, get_timeout_s=TIMEOUT_S).call("GET", "/v1/models")["data"]
        ]
    from gateway.catalog import Catalog

    catalog = Catalog(settings, quiet=True)
    return [model.name for model in catalog.models()] + [broken.name for broken in catalog.broken()]


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands, flags and model names in SHELL.

    \b
    In ~/.bashrc:                   eval "$(llamayard completion bash)"
    In ~/.zshrc, after compinit:    eval "$(llamayard completion zsh)"
    In ~/.config/fish/config.fish:  llamayard completion fish | source
    """
    completer = get_completion_class(shell)
    assert completer
    click.echo(completer(click.get_current_context().find_root().command, {}, "llamayard", VARIABLE).source())
