"""The Markdown trees that the chat draws."""

import json
import math

import pytest

from gateway.dashboard.markdown import MAX_DEPTH, parse


def node(tag, *children, **attributes):
    return {"tag": tag, **attributes, "children": list(children)}


@pytest.mark.parametrize(
    ("text", "tree"),
    [
        ("", []),
        ("**a** `b`\nc", [node("p", node("strong", "a"), " ", node("code", "b"), node("br"), "c")]),
        ("3. a\n4. b", [node("ol", node("li", "a"), node("li", "b"), start=3)]),
        ("```py title\n<b>", [node("pre", "<b>", language="py")]),
        ("a|\n-:|", [node("table", node("thead", node("tr", node("th", "a", align="right"))))]),
        ("<script>a</script> &lt;", [node("p", "<script>a</script> <")]),
        ("[a](https://a.example)", [node("p", node("a", "a", href="https://a.example"))]),
        ("![a](https://a.example)", [node("p", node("a", "Image: a", href="https://a.example"))]),
        *((text, [node("p", text)]) for text in ("[a](javascript:b)", "![a](data:image/png;b)", "[a](/b)")),
        ("[a]: https://a.example", [node("p", "[a]: https://a.example")]),
    ],
)
def test_trees(text, tree):
    assert parse(text, math.inf) == tree


def test_deep_emphasis_is_flattened_and_keeps_its_text():
    written = json.dumps(parse("*" * 4000 + "deep" + "*" * 4000, math.inf))
    assert "deep" in written
    assert written.count("strong") == MAX_DEPTH


def test_a_parse_ends_at_its_deadline_and_at_too_many_cells():
    assert parse("late", deadline=0) is None
    assert parse("a|" * 200 + "\n" + "-|" * 200 + "\n" + "b\n" * 200, math.inf) is None
