"""Prints what `llamayard check` found: each file, then the messages that repeat, then a summary."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import click

from gateway.catalog.check import CheckedModel, Report
from gateway.cli.colours import coloured
from gateway.logs import printable

# A message that is repeated more often is printed once, with this many of its places.
_MAX_REPEATS: Final = 3
_PLACE: Final = r"""(?:, entry (?:'.*?'|".*?"))?(?:, line \d+|:\d+)?"""


@dataclass(frozen=True)
class _Message:
    kind: str
    whole: str
    place: str
    text: str


def print_reports(reports: Sequence[Report], with_keys: bool, grouped: bool) -> None:
    messages = [_messages_of(report, with_keys) for report in reports]
    places = defaultdict[tuple[str, str], list[str]](list)
    for message in (message for of_file in messages for message in of_file if grouped):
        places[message.kind, message.text].append(message.place)
    groups = {key: found for key, found in places.items() if len(found) > _MAX_REPEATS}
    for report, of_file in zip(reports, messages, strict=True):
        count = f" ({_tally([model.status for model in report.models])})" if len(report.models) > 1 else ""
        click.echo(f"{printable(str(report.path))}: {coloured(report.status)}{count}")
        for model in report.models if with_keys else ():
            _print_keys(model)
        for message in of_file:
            if (message.kind, message.text) not in groups:
                click.echo(f"  {coloured(message.kind)}: {printable(message.whole)}")
    if groups:
        click.echo("\nRepeated (--no-group lists every place):")
    for (kind, text), found in sorted(groups.items(), key=lambda group: (group[0][0], -len(group[1]))):
        click.echo(f"  {coloured(kind)}, {len(found):,} times: {printable(text)}")
        click.echo(
            f"    in {printable('; '.join(found[:_MAX_REPEATS]))}; and {len(found) - _MAX_REPEATS:,} more"
        )
    click.echo(f"\n{_summary(reports)}")


def _messages_of(report: Report, with_keys: bool) -> list[_Message]:
    # The table of keys has already said why each ignored key is ignored.
    warnings = [message for message in report.warnings if not (with_keys and message in report.key_warnings)]
    located = re.compile(f"{re.escape(str(report.path))}({_PLACE}): (.*)", re.DOTALL)
    messages = []
    for kind, found in (("error", report.errors), ("warning", warnings)):
        for whole in found:
            match = located.fullmatch(whole)
            within, text = match.groups() if match else ("", whole)
            messages.append(_Message(kind, whole, report.path.name + within, text))
    return messages


def _print_keys(model: CheckedModel) -> None:
    click.echo(f"  model {printable(model.name)}")
    width = max((len(key.key) for key in model.keys), default=0)
    for key in model.keys:
        reason = f": {printable(key.reason)}" if key.reason else ""
        click.echo(f"    {key.line or '':>4}  {key.key:{width}}  {coloured(key.status)}{reason}")


def _tally(statuses: Sequence[str]) -> str:
    counts = Counter(statuses)
    return ", ".join(f"{counts[each]:,} {each}" for each in ("ok", "wrong", "unchecked") if counts[each])


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _summary(reports: Sequence[Report]) -> str:
    if not any(report.checked_anything for report in reports):
        return "Nothing was checked."
    files = [report.status for report in reports]
    models = [model.status for report in reports for model in report.models]
    parts = [
        f"{_counted(len(of), noun)}: {_tally(of)}" for noun, of in (("path", files), ("model", models)) if of
    ]
    errors = _counted(sum(len(report.errors) for report in reports), "error")
    warnings = _counted(sum(len(report.warnings) for report in reports), "warning")
    return f"{'. '.join(parts)}. {errors}, {warnings}."
