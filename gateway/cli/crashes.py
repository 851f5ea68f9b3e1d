"""`llamayard crashes`."""

import json
from typing import Any

import click

from gateway.cli.client import Client
from gateway.cli.options import CLIENT_SETTINGS, flag_given, json_option, with_settings
from gateway.cli.output import print_json, terminal_text
from gateway.errors import YardError
from gateway.health import is_up
from gateway.settings import Settings


@click.command()
@click.argument("report_id", required=False, metavar="[ID]")
@json_option
@with_settings("STATE_PATH", *CLIENT_SETTINGS)
def crashes(settings: Settings, report_id: str | None, as_json: bool) -> None:
    """List the crash reports, newest first, or show the whole report ID.

    They come from the server, or from the state folder if none runs or --state-path is given.
    """
    if not flag_given("STATE_PATH") and is_up(settings.address):
        reports = Client(settings).call("GET", "/admin/crashes")
    else:
        from gateway.fleet.crashes.reports import read_reports

        reports = read_reports(settings.state_path)
    if report_id and not (reports := [report for report in reports if report["id"] == report_id]):
        raise YardError(
            "not_found", f"There is no crash report {report_id!r}", "`llamayard crashes` lists them"
        )
    if as_json:
        print_json(reports)
    elif reports:
        click.echo(terminal_text("\n\n".join(map(_whole if report_id else _summary, reports))))
    else:
        click.echo("No crashes.")


def _summary(report: dict[str, Any]) -> str:
    # A refused load and a lost node have neither a signal nor an exit code.
    code = report.get("exit_code")
    ending = report["signal"] or (report.get("diagnosis") if code is None else f"exit code {code}")
    title = f"{report['id']}  {report['model']}: {ending} in phase {report['phase']}"
    return f"{title}\n  Cause:  {report['cause']}\n  Remedy: {report['remedy']}"


def _whole(report: dict[str, Any]) -> str:
    lines = [_summary(report), ""]
    for name, value in report.items():
        if value in (None, "") or name in ("id", "model", "cause", "remedy"):
            continue
        text = value if isinstance(value, str) else json.dumps(value, indent=2)
        lines.append(f"{name}:\n{text}" if "\n" in text else f"{name}: {text}")
    return "\n".join(lines)
