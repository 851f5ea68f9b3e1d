"""`llamayard doctor`."""

import dataclasses
from collections import Counter
from itertools import chain

import click

from gateway.cli.colours import coloured
from gateway.cli.options import ALL_SETTINGS, faulty_settings, ignored_settings, json_option, with_settings
from gateway.cli.output import print_json
from gateway.doctor import Finding, examine
from gateway.logs import printable
from gateway.settings import Settings


@click.command()
@json_option
@with_settings(*ALL_SETTINGS, strict=False)
def doctor(settings: Settings, as_json: bool) -> None:
    """Check the build, its kernels, the machine and every model, and give a remedy for each fault.

    It takes the flags and variables of `serve`. The exit status is 1 if it finds an error.
    """
    faults = (
        Finding.error("settings", f"the server would not start: {error.cause}", error.remedy)
        for error in faulty_settings()
    )
    ignored = (Finding.warning("settings", note, "Correct it, or unset it") for note in ignored_settings())
    findings = []
    for finding in chain(faults, ignored, examine(settings)):
        findings.append(finding)
        if not as_json:
            _print(finding)
    counts = Counter(finding.status for finding in findings)
    if as_json:
        print_json([dataclasses.asdict(finding) for finding in findings])
    else:
        click.echo(f"\nerrors: {counts['error']}, warnings: {counts['warning']}")
    if counts["error"]:
        raise SystemExit(1)


def _print(finding: Finding) -> None:
    click.echo(f"{coloured(finding.status, 8)}{printable(f'{finding.check}: {finding.message}')}")
    if finding.remedy:
        click.echo(f"{'':8}remedy: {printable(finding.remedy)}")
