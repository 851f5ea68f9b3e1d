import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gateway.files import decode_text

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"))

pytestmark = pytest.mark.slow


@given(TEXT, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
@example("name: <｜end▁of▁sentence｜>\n", "utf-8")
@example("# encoding: cp1252\nname: café\n", "utf-8")
def test_unicode_is_read_exactly(text, encoding):
    assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("text", ["name: café", "name: é\n", "name: “x”\n", "API_KEY=€µ"])
def test_windows_1252_is_read_exactly(text):
    assert decode_text(text.encode("cp1252")) == text


@given(st.binary())
def test_ascii_lines_survive_a_comment_in_any_other_encoding(comment):
    assert decode_text(b"# " + comment + b"\nAPI_KEY=abc\n").endswith("\nAPI_KEY=abc\n")
