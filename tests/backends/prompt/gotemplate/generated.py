"""Random Go templates, and what Go makes of them.

`python -m tests.backends.prompt.gotemplate.generated` writes go_outputs.json again. It needs `go`, and
Debian's golang-github-masterminds-sprig-dev.
"""

import json
import os
import random
import subprocess
from pathlib import Path

from backends.errors import WorkerError
from backends.prompt.escape import Escaper, restore
from backends.prompt.gotemplate import GoTemplate
from backends.prompt.gotemplate.values import Struct, from_json
from backends.protocol import worker_pb2 as pb

OUTPUTS = Path(__file__).with_name("go_outputs.json")
PARAMETERS = {
    "type": "object",
    "properties": {"to": {"type": "string"}, "a<b": {"maximum": 1000000, "minimum": 0.5, "default": None}},
    "required": ["to"],
    "limits": [1, 1e21, 1e-7, -2.5, True],
}
DATA = {
    "Input": "  two <b>words</b> & more\n",
    "Content": 'say "hi"<|im_end|>\t[é漢]',
    "RoleName": "user",
    "SystemPrompt": "",
    "MessageIndex": 2,
    "LastMessage": True,
    "Functions": [
        {"name": "send", "description": "Sends <mail>", "strict": False, "parameters": PARAMETERS},
        {"name": "wait", "description": "", "strict": True, "parameters": {}},
    ],
    "FunctionCall": {"name": "send", "arguments": '{"to": "a"}'},
}

# An expression of each type: text, int, bool, list, map or any. `{x}` stands for another of type x.
LEAVES = {
    "t": [
        *("$.Input", "$.Content", "$.RoleName", "$.SystemPrompt", "$t", '"user"', '""', '"<"', '" "', '"s"'),
        *(r'"a\n\"b\"\u00e9\x41\101"', "`raw }} \\n`", '"<|im_end|>"', '"12"'),
    ],
    "i": ["$.MessageIndex", "$i", "0", "1", "3", "-2", "0x0a", "07", "1_0"],
    "b": ["$.LastMessage", "true", "false"],
    "l": ["$.Functions", "$m.limits", "$m.required"],
    "m": ["$m", "$m.properties", "$m.properties.to"],
    "a": [
        ".",
        ".Name",
        "$.FunctionCall",
        "$.FunctionCall.name",
        "$m.absent",
        "$m.absent.deeper",
        "1.50",
        "1e6",
    ],
}
CALLS = {
    "t": [
        *("print {a} {a} {a}", "println {a} {a}", "toJson {a}", "toRawJson {a}", "toPrettyJson {a}"),
        *(
            'printf "%s=%d" {t} {i}',
            'printf "%q %v" {t} {a}',
            'printf "%-6s|%03d|%5.2f|%x" {t} {i} 1.256 {i}',
        ),
        *('printf "%d %s" {t}', 'printf "%t%%" {b} {t}', 'printf "%s" {l}', "html {t}", "urlquery {t}"),
        *("toString {a}", "{t} | trim", "{t} | upper", "lower {t}", "title {t}", "trimAll {t} {t}"),
        *(
            "trimPrefix {t} {t}",
            "trimSuffix {t} {t}",
            "{t} | replace {t} {t}",
            "repeat 2 {t}",
            "quote {a} {t}",
        ),
        *("squote {t}", "cat {t} {a}", "indent 2 {t}", "nindent 1 {t}", "join {t} {l}", "trunc -6 $.Input"),
        *("substr $.MessageIndex 9 $.Input", "default {t} {t}", "ternary {t} {t} {b}"),
    ],
    "i": [
        *("len {t}", "len {l}", "len {m}", "add1 {a}", "add {i} {i} {i}", "sub {i} {i}", "mul {i} {i}"),
        *("div {i} {i}", "mod {i} {i}", "max {i} {i}", "min {i} {i}", "int {t}"),
    ],
    "b": [
        *(
            "eq {t} {t}",
            "eq {i} {i} {i}",
            "ne {t} {t}",
            "lt {i} {i}",
            "ge {t} {t}",
            "le {i} {i}",
            "gt {i} {t}",
        ),
        *("not {a}", "and {b} {b}", "or {b} {b} {b}", "contains {t} {t}", "hasPrefix {t} {t}", "empty {a}"),
        *("hasSuffix {t} {t}", 'hasKey {m} "to"', "has {t} {l}", "eq $m.absent {t}"),
    ],
    "l": ["list {a} {a}", 'splitList " " {t}', "append {l} {a}", "keys {m} | sortAlpha", "until 3", "list"],
    "m": ['dict "z" {a} "k" {t}', "(index $.Functions 0).Parameters"],
    "a": [
        *(
            "index {l} {i}",
            'index {m} "type"',
            'index $m "properties" "to" "type"',
            "and {a} {a}",
            "first {l}",
        ),
        *("{a} | or {a}", "last {l}", "coalesce {a} {a}", 'get {m} "type"', "slice {l} 1", "upper {a}"),
    ],
}
ACTIONS = [
    *["[{A}]"] * 8,
    *(
        "[if {B}]{body}[end]",
        "[if {A}]{body}[else if {B}]{body}[else]{body}[end]",
        "[$t = {T}]",
        "[$i = {I}]",
    ),
    *("[with {A}][.]{body}[else]{body}[end]", "[with $t := {T}]{body}[else with {A}][.][end]", "[$t := {T}]"),
    *(
        "[range {L}]{body}[else]{body}[end]",
        "[range $t, $v := {M}][$v]{body}[end]",
        "[range $i := 2]{body}[end]",
    ),
    *("[range $i, $v := {L}][if eq $i 1][break][end][$v][end]", "[range {L}][if {B}][continue][end][.][end]"),
    *("[/* note }} */]", '[template "part" {A}]', "[$t][$i]"),
]
TEXTS = ["", "", " ", "\n", " \t\r\n ", "text", "{ ", "}}", "<|im_start|>", "é"]
PREAMBLE = '{{define "part"}}({{.}}){{end}}{{$t := "v"}}{{$i := 1}}{{$m := (index .Functions 0).Parameters}}'


def fill(pattern, choices):
    for name in choices:
        head, *rest = pattern.split("{" + name + "}")
        pattern = head + "".join(f"\0{name}\0" + part for part in rest)
    return "".join(choices[part]() if index % 2 else part for index, part in enumerate(pattern.split("\0")))


def expression(rng, kind, depth, bare=False):
    kind = rng.choice("ttiblmaa") if kind == "a" else kind
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(LEAVES[kind])
    call = fill(rng.choice(CALLS[kind]), {k: lambda k=k: expression(rng, k, depth - 1) for k in CALLS})
    return call if bare else f"({call})"


def body(rng, depth):
    choices = {k.upper(): lambda k=k: expression(rng, k, 2, bare=True) for k in CALLS}
    choices["body"] = lambda: body(rng, depth - 1) if depth else rng.choice(TEXTS)
    choices["open"] = lambda: rng.choice(["{{", "{{ ", "{{- ", "{{\n"])
    choices["close"] = lambda: rng.choice(["}}", " }}", " -}}"]) + rng.choice(TEXTS)
    actions = "".join(rng.choices(ACTIONS, k=rng.randint(1, 2)))
    return rng.choice(TEXTS) + fill(actions.replace("[", "{open}").replace("]", "{close}"), choices)


def templates(seed, count):
    """One in eight has lost a character, so that what Go refuses is tried too."""
    rng = random.Random(seed)
    for _ in range(count):
        source = body(rng, 1)
        if rng.random() < 1 / 8:
            at = rng.randrange(len(source))
            source = source[:at] + source[at + 1 :]
        yield source


def by_go(sources, data=DATA):
    cases = json.dumps([{"Template": source, "Data": data} for source in sources])
    command = ["go", "run", Path(__file__).with_name("oracle.go")]
    environment = os.environ | {"GO111MODULE": "off", "GOPATH": "/usr/share/gocode"}
    return json.loads(subprocess.check_output(command, env=environment, input=cases.encode()))


def by_us(source, data=DATA):
    """The data is escaped as a request's is, which must change nothing."""
    fields = Escaper(["<|im_end|>", "[INST]"]).data(data)
    fields["FunctionCall"] = from_json(fields["FunctionCall"])
    fields["Functions"] = [
        Struct({key.title(): from_json(each[key]) for key in each}, {key.title(): key for key in each})
        for each in fields["Functions"]
    ]
    try:
        return restore(GoTemplate(pb.Template(source=source)).render(Struct(fields)))
    except WorkerError:
        return None


if __name__ == "__main__":
    sources = list(templates(seed=1, count=600))
    rows = zip(sources, by_go([PREAMBLE + source for source in sources]), strict=True)
    OUTPUTS.write_text("[\n" + ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows) + "\n]\n")
