import pytest
import yaml as pyyaml
from hypothesis import given
from hypothesis import strategies as st

from gateway.catalog import yaml
from gateway.errors import YardError

DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.text("ab é🦙\n:#'\"{-", max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("abc", min_size=1), inner, max_size=3)
    ),
)


def refusal(text):
    with pytest.raises(YardError) as failure:
        yaml.load(text, "f.yaml")
    return str(failure.value)


@given(DOCUMENTS, st.booleans())
def test_reads_what_pyyaml_writes(document, flow):
    assert yaml.load(pyyaml.safe_dump(document, default_flow_style=flow), "f") == document


@given(st.text("a:- \n\t[]{}&*<!|'\"\\#?%,\0", max_size=30))
def test_any_text_is_a_value_or_a_named_error(text):
    try:
        yaml.load_located(text, "f.yaml")
    except YardError as error:
        assert error.cause.startswith("f.yaml")


@pytest.mark.parametrize(
    ("text", "value"),
    [("no", "no"), ("on", "on"), ("1e-5", 1e-5), ("010", "010"), ("12:30", "12:30"), (r'"it\'s"', "it's")],
)
def test_scalars_where_go_and_pyyaml_differ(text, value):
    assert yaml.load(f"key: {text}", "f") == {"key": value}


def test_located_values_keep_their_spelling_and_line():
    section = yaml.load_located("# note\nname: 3.10\nchat: |\n  text\n", "f")
    assert section["name"] == "3.10"
    assert (section.lines, section.text_lines["chat"]) == ({"name": 2, "chat": 3}, 4)


@pytest.mark.parametrize("merge", ["<<: *base", "!!merge <<: *base"])
def test_a_merge_is_shallow_and_own_keys_win(merge):
    text = f"- &base {{a: 1, b: {{x: 1}}}}\n- b: {{y: 2}}\n  {merge}\n"
    assert yaml.load(text, "f")[1] == {"a": 1, "b": {"y": 2}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(encoding, newline):
    text = "---\nname: café\nchat: |\n  one\n  two\n".replace("\n", newline)
    assert yaml.load(text.encode(encoding), "f") == {"name": "café", "chat": "one\ntwo\n"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: 1\nb:\n\tc: 2\n", ("line 3", "not tabs")),
        ('a: 1\nb: "open\nc: 2\nd: 3\n', ("line 2",)),
        ("a:\n  b: 1\n c: 2\n", ("line 3", "indentation")),
        ('a: 1\nb: "C:\\Users\\me"\n', ("line 2", "single quotes")),
        ("a: 1\nchat: {{.Input}}\n", ("line 2", "in quotes")),
        ("a:\xa01\nb: 2\n", ("line 2", "no-break spaces")),
        ("```yaml\na: 1\n```\n", ("line 1", "Markdown fence")),
        ("a: 1\n---\nb: 2\n", ("second document",)),
        ("a: 1\nb: \0\n", ("line 2", "not text")),
        ("a: &x [*x]\n", ("line 1", "alias")),
        ("a: !!python/object/apply:os.getcwd []\n", ("line 1", "not supported")),
    ],
)
def test_faults_name_their_line_and_cure(text, words):
    message = refusal(text)
    assert all(word in message for word in ("f.yaml", *words)), message


def test_nesting_and_alias_expansion_are_bounded():
    assert "nested over 64" in refusal("[" * 200 + "]" * 200)
    doubling = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    assert "aliases expand" in refusal(doubling)
