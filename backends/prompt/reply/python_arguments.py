"""Python's keyword arguments, turned into JSON as they arrive."""

from string import hexdigits
from typing import Final

from backends.prompt.reply.arguments import dump, escaping, typed_json
from backends.prompt.reply.scanner import Parse, Scanner, Sink, discard

_QUOTES: Final = ("'", '"')
_HEX_DIGITS: Final = {"x": 2, "u": 4}


def python_arguments(scan: Scanner, exact: bool, sink: Sink) -> Parse[None]:
    """Read up to the closing parenthesis, which stays unread. With `exact`, a grammar wrote them."""
    lead = "{"
    while (yield from scan.next_visible()) != ")":
        key = yield from scan.before(("=", ")"))
        if not (yield from scan.take("=")):
            break
        sink(f"{lead}{dump(key.strip())}: ")
        lead = ", "
        if (quote := (yield from scan.next_visible())) in _QUOTES:
            yield from _string(scan, quote, exact, sink)
        elif text := (yield from _expression(scan)):
            sink(typed_json(text, {"any"}))
        else:
            sink("null" if (yield from scan.peek()) else "")
        yield from scan.skip(",")
    if (yield from scan.peek()):
        sink("{}" if lead == "{" else "}")


def _string(scan: Scanner, quote: str, exact: bool, sink: Sink) -> Parse[None]:
    """Models leave quotes unescaped, so one ends the string only where the argument can end."""
    scan.position += 1
    sink('"')
    while found := (yield from scan.until((quote, "\\"), escaping(sink))):
        if found != quote:
            # A grammar holds strings to JSON, which has this one escape more.
            sink("/" if exact and (yield from scan.take("/")) else (yield from _escape(scan)))
            continue
        start = scan.position
        if (yield from scan.next_visible()) in (",", ")", ""):
            sink('"')
            return
        scan.position = start
        escaping(sink)(quote)


def _escape(scan: Scanner) -> Parse[str]:
    """The JSON for what follows a backslash. As in Python, an unknown escape keeps its backslash."""
    start, char = scan.position, (yield from scan.peek())
    if not char:
        return ""
    scan.position += 1
    if char in "\"\\nrtbf'":
        return char if char == "'" else "\\" + char
    digits = ""
    while (
        len(digits) < _HEX_DIGITS.get(char, 0) and (digit := (yield from scan.peek())) and digit in hexdigits
    ):
        digits += digit
        scan.position += 1
    if len(digits) == _HEX_DIGITS.get(char):
        return "\\u" + digits.zfill(4)
    scan.position = start
    return "\\\\"


def _expression(scan: Scanner) -> Parse[str]:
    """The text of a value with its brackets balanced, or "" if the reply ends within it."""
    start, depth = scan.position, 0
    while found := (yield from scan.until((*_QUOTES, *"([{}]),"), discard)):
        if found in _QUOTES:
            while (yield from scan.until((found, "\\"), discard)) == "\\":
                scan.position += len((yield from scan.peek()))
        elif found in "([{":
            depth += 1
        elif depth == 0 and found in ",)":
            scan.position -= 1
            return scan.text[start : scan.position].strip()
        elif found != ",":
            depth = max(depth - 1, 0)
    return ""
