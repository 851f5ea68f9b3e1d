"""`llamayard run`: a streaming chat in the terminal."""

import contextlib
import select
import sys

import click

from gateway.cli.client import Client, path_segment
from gateway.cli.completion import model_names
from gateway.cli.options import CLIENT_SETTINGS, with_settings
from gateway.cli.output import terminal_text
from gateway.cli.private_server import needs_private_server, private_server
from gateway.errors import YardError
from gateway.settings import Settings

HELP = "/clear forgets the chat, Ctrl-C stops a reply, and /bye or Ctrl-D leaves."
PIPE_WAIT_S = 3


class Conversation:
    def __init__(self, client: Client, model: str, system: str | None, max_tokens: int | None) -> None:
        self._client = client
        self._fields = {"model": model, "stream": True, "max_tokens": max_tokens}
        self._opening = [{"role": "system", "content": system}] if system else []
        self.turns: list[dict[str, str]] = []

    def say(self, text: str) -> None:
        """Print the reply as it comes. What was said before an interruption stays in the chat."""
        question, reply, finish_reason = {"role": "user", "content": text}, "", None
        body = self._fields | {"messages": [*self._opening, *self.turns, question]}
        try:
            for event in self._client.events("/v1/chat/completions", body):
                for choice in event["choices"]:
                    thought, piece = (
                        choice["delta"].get(key) or "" for key in ("reasoning_content", "content")
                    )
                    if thought:
                        click.secho(terminal_text(thought), nl=False, dim=True, err=True)
                    click.echo(terminal_text(piece), nl=False)
                    reply += piece
                    finish_reason = choice["finish_reason"]
        finally:
            if reply:
                click.echo()
                self.turns += [question, {"role": "assistant", "content": reply}]
        if finish_reason == "length":
            click.secho("(cut short by the token limit or the context size)", dim=True, err=True)


@click.command()
@click.argument("model", shell_complete=model_names)
@click.argument("prompt", nargs=-1)
@click.option("--system", help="A system message.")
@click.option("--max-tokens", type=click.IntRange(min=1), help="The longest reply.")
@with_settings("MODELS_PATH", *CLIENT_SETTINGS)
def run(
    settings: Settings, model: str, prompt: tuple[str, ...], system: str | None, max_tokens: int | None
) -> None:
    """Chat with MODEL, or answer one PROMPT. Piped input is put before the PROMPT, or is the prompt.

    If no server runs, or --models-path is given, a private one is started for the chat.
    """
    question = _question(" ".join(prompt))
    with contextlib.ExitStack() as cleanup:
        client = Client(settings)
        if needs_private_server(settings):
            client = cleanup.enter_context(private_server(settings))
        conversation = Conversation(client, model, system, max_tokens)
        if question:
            conversation.say(question)
        else:
            # This reports a wrong model name before the user has typed anything.
            client.call("GET", f"/v1/models/{path_segment(model)}")
            _converse(conversation)


def _question(prompt: str) -> str:
    """Join piped input and the prompt. The result is empty for an interactive chat."""
    if sys.stdin and sys.stdin.isatty():
        return prompt
    piped = ""
    # A caller with a prompt may have left the input open without meaning to write to it.
    if sys.stdin and select.select([sys.stdin], [], [], PIPE_WAIT_S if prompt else None)[0]:
        piped = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace").strip()
    elif sys.stdin:
        notice = f"(no piped input came in {PIPE_WAIT_S} s, so the prompt goes alone; </dev/null skips this)"
        click.secho(notice, dim=True, err=True)
    if not (piped or prompt):
        raise YardError("invalid_request", "The input is empty", "Give a prompt, or run this in a terminal")
    return "\n\n".join(filter(None, (piped, prompt)))


def _converse(conversation: Conversation) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  Importing it gives input() editing and history.
    click.secho(HELP, dim=True)
    while True:
        try:
            line = input(">>> ").strip()
            if line in ("/bye", "/exit", "/quit"):
                return
            if line == "/clear":
                conversation.turns.clear()
            elif line in ("/help", "/?"):
                click.echo(HELP)
            elif line:
                conversation.say(line)
        except KeyboardInterrupt:
            click.echo()
        except EOFError:
            click.echo()
            return
        except YardError as error:
            click.secho(terminal_text(f"Error: {error}"), fg="red", err=True)
