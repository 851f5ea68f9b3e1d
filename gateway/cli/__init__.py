"""The `llamayard` command. A command's module is imported only when it runs, so help is instant."""

import importlib
import keyword
import os
from typing import Any, Final

import click
from click.shell_completion import CompletionItem

from gateway.errors import YardError

# Name: module, summary.
COMMANDS: Final = {
    "serve": ("serve", "Start the server."),
    "service": ("service", "Run the server in the background, and start it with the machine."),
    "pull": ("gallery", "Download a model from a gallery or Hugging Face."),
    "import": ("importing", "Use the models of Ollama, LM Studio or the Hugging Face cache."),
    "search": ("gallery", "Search the galleries."),
    "run": ("chat", "Chat with a model in the terminal."),
    "launch": ("launch", "Run a coding agent on a local model."),
    "ls": ("status", "List the models."),
    "show": ("show", "Describe a model."),
    "ps": ("status", "List the running workers."),
    "stop": ("status", "Unload a model."),
    "rm": ("gallery", "Delete a model."),
    "keys": ("keys", "Make, list and remove named API keys."),
    "usage": ("keys", "Show the requests and tokens of each key."),
    "check": ("check", "Validate configs, model folders and gallery files."),
    "convert": ("convert", "Convert safetensors or 2023 GGML weights to GGUF."),
    "doctor": ("doctor", "Check this machine, the build and the models."),
    "crashes": ("crashes", "Show the crash reports."),
    "completion": ("completion", "Print the script for shell completion."),
}
# Ollama's names for our commands.
ALIASES: Final = {"list": "ls"}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        cmd_name = ALIASES.get(cmd_name, cmd_name)
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{COMMANDS[cmd_name][0]}")
        command: click.Command = getattr(module, cmd_name + "_" * keyword.iskeyword(cmd_name))
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[Any]:
        # click's own would import every command for its summary.
        names = [name for name in (*COMMANDS, *ALIASES) if name.startswith(incomplete)]
        commands = [CompletionItem(name, help=COMMANDS[ALIASES.get(name, name)][1]) for name in names]
        return [*commands, *click.Command.shell_complete(self, ctx, incomplete)]

    def main(self, *args: Any, **kwargs: Any) -> Any:
        if "_LLAMAYARD_COMPLETE" in os.environ:
            # This replaces click's completion for bash.
            importlib.import_module(f"{__name__}.completion")
        return super().main(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except YardError as error:
            raise click.ClickException(str(error)) from None


@click.group("llamayard", cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="llamayard")
def main() -> None:
    """A self-hosted model server for OpenAI, Ollama and Anthropic clients."""
