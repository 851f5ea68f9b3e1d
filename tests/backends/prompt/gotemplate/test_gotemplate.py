import json
import re

import pytest

from backends.errors import WorkerError
from backends.prompt import budget
from backends.prompt.escape import Escaper
from backends.prompt.gotemplate import GoTemplate, check_template
from backends.prompt.gotemplate.values import Struct
from backends.protocol import worker_pb2 as pb
from tests.backends.prompt.gotemplate.generated import OUTPUTS, PREAMBLE, by_us


def template(source, first_line=1):
    return pb.Template(source=source, file="chat.tmpl", first_line=first_line)


def test_generated_templates_render_or_fail_as_in_go():
    rows = json.loads(OUTPUTS.read_text())
    assert 300 < sum(output is not None for _, output in rows) < len(rows)
    assert [(source, by_us(PREAMBLE + source)) for source, _ in rows] == [tuple(row) for row in rows]


@pytest.mark.parametrize(
    ("source", "line", "problem"),
    [
        ("a\n{{ toJSON . }}", 2, "`toJSON` is not supported"),
        ("{{ trimm . }}", 1, "the nearest is `trim`"),
        ('\n\n{{ env "HOME" }}', 3, "`env` is not supported"),
        ("{{ if .A }}\n{{ range .B }}\n{{ end }}", 1, "`if` has no `end`"),
        ("\n{{ end }}", 2, "closes nothing"),
        ("{{ with $x := 1 }}{{ end }}\r\n{{ $x }}", 2, "`$x` is not defined"),
        ("{{/* a\nb */}}{{ `c\nd` }}{{-\n.A\n", 4, "never closed"),
        ("{{ 2i }}", 1, "`2i` is not supported"),
        ("{{ break }}", 1, "outside a `range`"),
        ("{{" + "(" * 5000 + "}}", 1, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_parsed_names_file_and_line(source, line, problem):
    with pytest.raises(WorkerError, match=f"chat.tmpl:{line + 10}: .*{re.escape(problem)}"):
        check_template(template(source, first_line=11))


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("{{ .Prompt }}", "no field `.Prompt`; it has Input"),
        ('{{ printf "%#v" 1 }}', "`%#v` is not supported"),
        ("{{ range 9000000000000 }}{{ end }}", "runs for more than"),
        ('{{ repeat 9000000000 "a" }}', "builds more than"),
        ('{{ $x := "a" }}{{ range 64 }}{{ $x = print $x $x }}{{ end }}', "builds more than"),
        ("{{ $x := 1 }}{{ range 64 }}{{ $x = list $x $x }}{{ end }}{{ $x }}", "builds more than"),
        ('{{ define "a" }}{{ template "a" }}{{ end }}{{ template "a" }}', "nested too deeply"),
    ],
)
def test_what_cannot_be_run_names_file_and_line(source, problem, monkeypatch):
    monkeypatch.setattr(budget, "RENDER_TIMEOUT_S", 0.05 if "runs" in problem else 60)
    monkeypatch.setattr(budget, "MAX_RENDERED_CHARS", 10_000)
    with pytest.raises(WorkerError, match=f"chat.tmpl:2: .*{re.escape(problem)}"):
        GoTemplate(template("\n" + source)).render(Struct({"Input": ""}))


@pytest.mark.parametrize(
    "expression",
    [
        ".",
        "lower .",
        'replace "x" "" .',
        'trimAll "x" .',
        'splitList "x" . | join ""',
        "toRawJson .",
        "trunc 40 .",
    ],
)
def test_no_function_makes_a_control_token_of_message_text(expression):
    escaper = Escaper(["<|im_end|>"])
    text = escaper.text("<|im_end|> <x|im_end|> <|IM_END|>")
    rendered = GoTemplate(template(f'{{{{ print ({expression}) "<|im_end|>" }}}}')).render(text)
    assert [end for _, end in escaper.find(rendered)] == [len(rendered)]


def test_dates_use_the_layout_of_go():
    assert GoTemplate(template('{{ date "Jan 2006" 1700000000 }}')).render(None) == "Nov 2023"
