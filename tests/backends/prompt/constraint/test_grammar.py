import json

import pytest

from backends.errors import WorkerError
from backends.protocol import worker_pb2 as pb
from benchmarks.schemas.samples import Booking, Owner, Tree, validate, varied_schemas
from tests.backends.prompt.support import chat, read_pieces, tool, vocabulary
from tests.backends.prompt.walks import Stage
from tests.support import llama_source

PLAIN = "{{ messages[0].content }}"


@pytest.fixture(scope="module")
def stage():
    return Stage(PLAIN)


@pytest.fixture(scope="module")
def real():
    return Stage(PLAIN, vocabulary("gpt-2"))


@pytest.mark.slow
def test_whatever_the_grammar_allows_fits_the_schema(stage):
    caught = []
    for seed, schema in enumerate(varied_schemas(200)):
        try:
            reply = stage.wander(stage.prepare(chat(schema=schema)), seed)
        except WorkerError as error:
            caught.append(error.cause)
        else:
            assert reply.finish == "stop"
            validate(json.loads(reply.text), schema)
    assert len(caught) < 4
    assert all("after generation" in cause for cause in caught)


@pytest.mark.parametrize("model", [Owner, Tree, Booking])
def test_pydantic_reads_whatever_the_grammar_allows(stage, model):
    prompt = stage.prepare(chat(schema=model.model_json_schema()))
    for seed in range(10):
        assert model.model_validate_json(stage.wander(prompt, seed).text)


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (
            {"type": "object"},
            '{"a": [1, {"b": null}]}',
            ['{ "a": 1}', '{"a":  1}', "{\n}", "{} ", " {}", "[]"],
        ),
        ({"properties": {"a": {}}}, '{"a": 1}', ['{"b": 1}', "1"]),
        ({"properties": {"a": {}}, "additionalProperties": True}, '{"b": 1}', ["1"]),
        (
            {"type": "string", "format": "date"},
            '"2024-02-29"',
            ['"2023-02-29"', '"1900-02-29"', '"0000-01-01"'],
        ),
        ({"type": "string", "format": "time"}, '"23:59:59.5Z"', ['"23:59:60Z"', '"10:00:00"']),
        ({"type": "string", "pattern": r"^\d\w$"}, '"1a"', ['"١a"', '"1é"']),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, "1", ["0"]),
        ({"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}, "[2, 1]", ["[1, 1]"]),
        (
            {
                "type": "array",
                "items": {"enum": [1, 2, 2, 3]},
                "uniqueItems": True,
                "minItems": 1,
                "maxItems": 2,
            },
            "[3, 1]",
            ["[]", "[2, 2]", "[1, 2, 3]"],
        ),
        ({"items": {"enum": [1, 2, "a"], "type": "integer"}, "uniqueItems": True}, "[2, 1]", ['["a"]']),
        ({"type": "object", "propertyNames": {"enum": ["a"]}}, '{"a": 1}', ['{"b": 1}']),
        ({"type": "string", "pattern": r"\A\<a{,2}\>{b}\Z"}, '"<a>{b}"', ['"<aaa>{b}"', '"<a>{b}c"']),
        ({"type": "string", "pattern": r"^[^][[&&]\p{Lu}{2}$"}, '"x&ÉA"', ['"xaÉA"', '"x[aa"']),
        ({"type": "string", "pattern": r"^\[[^]]+\]$"}, '"[ab]"', ['"[a]b]"']),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**64 - 1}, "-123456789012345", ["9" * 20]),
        ({"type": "number", "minimum": 5e-324, "maximum": 1.7976931348623157e308}, "0.5", ["0", "-1"]),
        ({"$defs": {"Page[é t]": {"type": "null"}}, "$ref": "#/$defs/Page[é t]"}, "null", ["1"]),
    ],
)
def test_schemas_allow_and_refuse(stage, schema, allowed, refused):
    assert stage.allows(chat(schema=schema), allowed)
    assert [text for text in refused if stage.allows(chat(schema=schema), text)] == []


def test_a_rule_that_no_grammar_can_hold_is_checked_at_the_end(stage):
    job = chat(schema={"type": "array", "uniqueItems": True})
    assert stage.read(job, "[1, 2]").finish == "stop"
    with pytest.raises(WorkerError, match="uniqueItems"):
        stage.read(job, "[1, 1]")


def test_the_check_at_the_end_matches_keys_within_its_time(stage):
    patterns = {"^n": {"type": "integer"}, "^(a|aa)+$": {"type": "null"}}
    job = chat(schema={"patternProperties": patterns, "additionalProperties": False, "minProperties": 1})
    assert stage.read(job, '{"n.1": 1, "aa": null}').finish == "stop"
    for reply, problem in [('{"n": null}', "`type`"), ('{"b": 1}', "`additionalProperties`")]:
        with pytest.raises(WorkerError, match=problem):
            stage.read(job, reply)
    with pytest.raises(WorkerError, match="could not be checked"):
        stage.read(job, json.dumps({"a" * 80 + "b": None}))


def test_a_schema_is_not_multiplied_by_its_keys(stage):
    schema = {"propertyNames": {"enum": list(range(2000))}, "additionalProperties": {"const": "x" * 20_000}}
    assert len(stage.prepare(chat(schema=schema)).grammar) < 30_000


@pytest.mark.parametrize("sign", ["[", "<"])
def test_a_grammar_of_unclosed_brackets_is_refused_at_the_first(stage, sign):
    with pytest.raises(WorkerError, match="cannot be read"):
        stage.prepare(chat(gbnf="root ::= " + sign * 250_000))


def test_a_format_that_means_nothing_is_listed(stage):
    job = chat(schema={"type": "string", "format": "password"})
    assert stage.prepare(job).ignored == ["response_format.format=password"]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": "^[a-$"},
        {"type": "text"},
        {"$ref": "#/$defs/missing"},
        {"$ref": "other.json"},
        {"$ref": "#"},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"enum": []},
        {"properties": 3},
        {"required": "a", "uniqueItems": "yes"},
        [],
        False,
        json.loads('{"items":' * 70 + "{}" + "}" * 70),
    ],
    ids=lambda schema: str(schema)[:50],
)
def test_a_wrong_schema_is_refused_before_any_token(real, schema):
    with pytest.raises(WorkerError, match="response_format") as refusal:
        real.constraint(real.prepare(chat(schema=schema)))
    assert refusal.value.code == "invalid_request"


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "qwen2"])
def test_keys_and_punctuation_need_no_sampling(name):
    value = {"first_long_key": "<tool_call> 🦙", "second": {"third": [1, "é"]}}
    properties = {key: {"const": item} for key, item in value.items()}
    stage = Stage(PLAIN, vocabulary(name))
    prompt = stage.prepare(chat(schema={"properties": properties, "required": list(value)}))
    constraint, tokens, sampled = stage.constraint(prompt), [], 0
    while not constraint.is_complete:
        step = constraint.forced()
        sampled += not step
        for token in step or [int(constraint.mask().argmax())]:
            constraint.consume(token)
            tokens.append(token)
    assert json.loads(read_pieces(prompt.reader(), tokens).text) == value
    assert sampled <= 2


@pytest.mark.parametrize(
    ("name", "allowed"),
    [
        ("json", '{"a": [1, 2.5e3, "x\\n"],\n  "b": {"c": null} }'),
        ("json_arr", '[\n{"a": 1},\n2]'),
        ("arithmetic", "(a +12) *b1 = 7\n"),
        ("chess", "1. e4 e5\n2. Nf3 O-O\n"),
        ("list", "- one\n- two\n"),
        ("japanese", "こんにちは 世界"),
        ("english", "Hello, world."),
        ("c", "int f(int x){int y = x+1;while(y<3){y = g(y);}return y;}"),
    ],
)
def test_the_grammars_of_llama_cpp_work(stage, name, allowed):
    job = chat(gbnf=llama_source.grammar(name))
    assert stage.allows(job, allowed)
    assert not stage.allows(job, "§" + allowed)


@pytest.mark.parametrize(
    ("gbnf", "allowed", "refused"),
    [
        ('\ufeffroot ::= "yes" | "no" # either\r\n', "no", "maybe"),
        ('root ::= [a-z]+ "a"', "banana", "ab"),
        ('root ::= word "s" | "(" root ")"\nword ::= [a-z]+', "(cats)", "(cat)"),
        ('root ::= "(" root ")" | "a" "b"? "bc"', "(abc)", "(ab)"),
        ('root ::= (\n  "\\x41" |\n  [\\u00e9-]\n){2,3} .', "Aé-\n", "A."),
        ('root ::= my-rule my_rule start\nmy-rule ::= "a"\nmy_rule ::= "b"\nstart ::= "/" | ', "ab/", "aa"),
        ('root ::= [^"\\]/]* "\\""', 'a b"', 'a]"'),
        ('root ::= "a" root | ""', "", "b"),
        ('root ::= "[" ws root? "]"\nws ::= ([ \\n] ws)?', "[" + " " * 64 + "[]]", "[" + " " * 65 + "]"),
        ('root ::= "a"{2} "b"{0} "c"{1,} [^]', "aaccé", "abcc"),
        ('root ::= "🦙\\x7f\\x00\\t" | "é🦙" root "/"', "é🦙🦙\x7f\0\t/", "é🦙"),
        ("root ::= !<[97]>+ <[97]>", "bca", "aa"),
    ],
)
def test_gbnf_means_what_it_does_in_llama_cpp(stage, gbnf, allowed, refused):
    assert stage.allows(chat(gbnf=gbnf), allowed)
    assert not stage.allows(chat(gbnf=gbnf), refused)


@pytest.mark.parametrize(
    "gbnf", ['root ::= "a', "root ::= other", 'start ::= "a"', "root ::= [z-a]", "root ::= root"]
)
def test_a_wrong_grammar_is_refused(real, gbnf):
    with pytest.raises(WorkerError, match="`grammar`"):
        real.constraint(real.prepare(chat(gbnf=gbnf)))


def test_a_named_tool_is_the_only_one_and_is_called_once(stage):
    tools = [tool(name, {}) for name in ("a", "b")]
    job = chat(tools=tools, tool_choice=pb.TOOL_CHOICE_REQUIRED, forced_tool="b")
    assert stage.wander(stage.prepare(job), 0).calls == [("b", {})]


def test_tools_beside_a_schema_give_a_call_or_a_value(stage):
    job = chat(tools=[tool("a", {})], schema={"type": "integer"})
    assert stage.allows(job, "1")
    assert stage.allows(job, '{"name": "a", "arguments": {}}')
    assert not stage.allows(job, "one")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [tool("a", {})], "forced_tool": "b"}, "tool_choice"),
        ({"tool_choice": pb.TOOL_CHOICE_REQUIRED}, "tool_choice"),
        ({"tools": [tool("a", {})] * 2}, "tools"),
        ({"tools": [tool('a"', {})]}, "tools"),
        ({"tools": [tool("a", [])]}, "tools"),
    ],
)
def test_wrong_tools_are_refused(stage, fields, param):
    with pytest.raises(WorkerError) as refusal:
        stage.prepare(chat(**fields))
    assert refusal.value.param == param


def test_a_model_that_knows_no_tools_is_held_to_one_call_unless_more_are_asked_for(stage):
    twice = "\n".join(['{"name": "a", "arguments": {}}'] * 2)
    required = {"tools": [tool("a", {})], "tool_choice": pb.TOOL_CHOICE_REQUIRED}
    assert not stage.allows(chat(**required), twice)
    assert stage.allows(chat(**required, parallel_tool_calls=True), twice)
