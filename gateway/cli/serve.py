"""`llamayard serve`."""

import dataclasses
from itertools import pairwise

import click

from gateway.cli.options import ALL_SETTINGS, BOOLEANS, given_flags, ignored_settings, with_settings
from gateway.settings import Settings
from gateway.settings.sources import flag_of, load


class ServeCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # In `--debug some-model`, the model must not be read as the value of the flag.
        switches = {flag_of(name) for name in BOOLEANS}
        spelled = [
            f"{word}=true" if word in switches and following.lower() not in ("true", "false") else word
            for word, following in pairwise([*args, ""])
        ]
        return super().parse_args(ctx, spelled)


@click.command(cls=ServeCommand)
@click.argument("install", nargs=-1, metavar="[MODEL]...")
@with_settings(*ALL_SETTINGS)
def serve(settings: Settings, install: tuple[str, ...]) -> None:
    """Start the server, and install any MODEL named: a gallery id or a URI.

    Each flag but --host and --port is also a variable: --models-path is LLAMAYARD_MODELS_PATH.
    """
    from gateway import server

    flags = given_flags()
    settings = dataclasses.replace(settings, models=settings.models + install)
    server.run(settings, ignored_settings(), lambda: load(flags)[0])
