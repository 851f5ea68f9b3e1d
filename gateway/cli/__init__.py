"""The `llamayard` command. A command's module is imported only when it runs, so help is instant."""

import importlib
from typing import Any, Final

import click

from gateway.errors import YardError

# Name: module, summary.
COMMANDS: Final = {
    "serve": ("serve", "Start the server."),
    "pull": ("gallery", "Download a model from a gallery or Hugging Face."),
    "search": ("gallery", "Search the galleries."),
    "run": ("chat", "Chat with a model in the terminal."),
    "launch": ("launch", "Run a coding agent on a local model."),
    "ls": ("status", "List the models."),
    "ps": ("status", "List the running workers."),
    "stop": ("status", "Unload a model."),
    "rm": ("gallery", "Delete a model."),
    "keys": ("keys", "Make, list and remove named API keys."),
    "usage": ("keys", "Show the requests and tokens of each key."),
    "check": ("check", "Validate configs, model folders and gallery files."),
    "convert": ("convert", "Convert safetensors or 2023 GGML weights to GGUF."),
    "doctor": ("doctor", "Check this machine, the build and the models."),
    "crashes": ("crashes", "Show the crash reports."),
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"{__name__}.{COMMANDS[cmd_name][0]}"), cmd_name
        )
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except YardError as error:
            raise click.ClickException(str(error)) from None


@click.group("llamayard", cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="llamayard")
def main() -> None:
    """A self-hosted model server for OpenAI, Ollama and Anthropic clients."""
