"""Markdown as a tree of plain data, from which the page builds a reply without reading any string as HTML."""

import time
from collections.abc import Iterable
from typing import Any, Final

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

# A table's short rows are padded, so a small text can ask for millions of cells.
MAX_TOKENS: Final = 50_000
MAX_DEPTH: Final = 40

# Text, or `{tag, children}` with any of `href`, `start`, `align` and `language`.
Node = str | dict[str, Any]


class _TooCostly(Exception):
    pass


def _check_cost(state: StateBlock | StateInline, *_: object) -> bool:
    """A rule that matches nothing. The parser tries it first at each step, which lets us end a parse."""
    if len(state.tokens) > MAX_TOKENS or time.monotonic() > state.env["deadline"]:
        raise _TooCostly
    return False


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


# This preset has tables and strikethrough, and no HTML. A reference would repeat its address at each use.
_PARSER: Final = _Parser("js-default").disable("reference")
_PARSER.block.ruler.before("table", "cost", _check_cost, {"alt": ["paragraph", "blockquote", "list"]})
_PARSER.inline.ruler.before("text", "cost", _check_cost)


def parse(text: str, deadline: float) -> list[Node] | None:
    """None if the tree is too large, or is not ready by `deadline` on the monotonic clock."""
    try:
        return _tree(_PARSER.parse(text, {"deadline": deadline}))
    except _TooCostly:
        return None


def _tree(tokens: Iterable[Token]) -> list[Node]:
    stack: list[list[Node]] = [[]]
    for token in tokens:
        # The paragraphs of a tight list are hidden.
        if token.hidden:
            continue
        if token.nesting < 0:
            stack.pop()
        elif token.nesting == 0:
            stack[-1].extend(_leaves(token))
        elif len(stack) > MAX_DEPTH:
            stack.append(stack[-1])
        else:
            element: dict[str, Any] = {"tag": token.tag, **_attributes(token), "children": []}
            stack[-1].append(element)
            stack.append(element["children"])
    return stack[0]


def _attributes(token: Token) -> dict[str, Any]:
    kept: dict[str, Any] = {name: token.attrs[name] for name in ("href", "start") if name in token.attrs}
    style = str(token.attrs.get("style", ""))
    return kept | {"align": style.removeprefix("text-align:")} if style else kept


def _leaves(token: Token) -> list[Node]:
    match token.type:
        case "inline":
            return _tree(token.children or ())
        case "fence" | "code_block":
            language = token.info.strip().partition(" ")[0][:40]
            return [{"tag": "pre", "language": language, "children": [token.content]}]
        case "code_inline":
            return [{"tag": "code", "children": [token.content]}]
        case "softbreak" | "hardbreak" | "hr":
            return [{"tag": token.tag, "children": []}]
        case "image":
            # Fetching it would tell another host whatever the model put in the address.
            label = f"Image: {token.content or token.attrs['src']}"
            return [{"tag": "a", "href": token.attrs["src"], "children": [label]}]
    return [token.content] if token.content else []
