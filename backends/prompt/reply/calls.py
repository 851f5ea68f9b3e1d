"""Reads tool calls in any format of the table, passing arguments on as they arrive."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Final, Protocol

from backends.prompt.formats import CallFormat, Elements, Tags
from backends.prompt.refusals import strict_json
from backends.prompt.reply.arguments import dump, gemma_arguments, tagged_arguments
from backends.prompt.reply.element_arguments import ElementReader
from backends.prompt.reply.python_arguments import python_arguments
from backends.prompt.reply.scanner import Parse, Scanner

_NAME_KEYS: Final = ("name", "function", "tool_name")
_ARGUMENT_KEYS: Final = ("arguments", "parameters")
_OTHER_KEYS: Final = ("type", "id", "tool_call_id")
_MAX_NAME_CHARS: Final = 128


class Output(Protocol):
    def reasoning(self, text: str) -> None: ...

    def text(self, text: str) -> None: ...

    def call(self, name: str) -> None:
        """Begin a call. Its arguments follow."""

    def arguments(self, text: str) -> None: ...


def whole_call(
    value: Any, name_key: str = "name", arguments_key: str = "arguments"
) -> tuple[str, str] | None:
    """The name and the arguments of a call that is already parsed."""
    if not isinstance(value, dict):
        return None
    if isinstance(value.get("function"), dict):
        value = value["function"]
    name = next((value[key] for key in (name_key, *_NAME_KEYS) if isinstance(value.get(key), str)), "")
    arguments = next((value[key] for key in (arguments_key, *_ARGUMENT_KEYS) if key in value), None)
    text = arguments if arguments and isinstance(arguments, str) else dump(arguments or {})
    return (name, text) if name else None


class CallParser:
    """Each method returns whether it found a call. If not, the caller rewinds, and the text is content."""

    def __init__(
        self,
        scan: Scanner,
        out: Output,
        tools: Mapping[str, Any],
        exact: bool,
        parallel: bool,
        strict: Collection[str] = (),
        on_open: Callable[[CallFormat, int], None] = lambda row, position: None,
    ) -> None:
        """`on_open` hears where a call's body starts, or in a JSON object, where the name's key ends."""
        self._strict = strict
        self._on_open = on_open
        self._scan = scan
        self._out = out
        self._tools = tools
        self._exact = exact
        self._parallel = parallel

    def section(self, row: CallFormat) -> Parse[bool]:
        """Read a run of calls, from the format's trigger on."""
        scan = self._scan
        found = False
        yield from scan.skip(row.after_text)
        if not (yield from scan.skip(row.open)):
            return False
        while True:
            start = scan.position
            if found:
                yield from scan.skip(row.separator)
            if not (yield from scan.skip(row.mark)) or not (yield from self._body(row)):
                scan.position = start
                break
            found = True
            if not self._parallel:
                return True
            yield from scan.skip(row.call_close)
        if found:
            yield from scan.skip(row.close)
        return found

    def _body(self, row: CallFormat) -> Parse[bool]:
        if row.after_name is not None:
            return (yield from self._named(row, row.after_name))
        scan = self._scan
        listed = (row.listed or not self._exact) and (yield from scan.skip("["))
        if not (yield from self._object(row)):
            return False
        while self._parallel and (
            (yield from scan.skip(",")) or (not self._exact and (yield from scan.skip(";")))
        ):
            if not (yield from self._object(row)):
                break
        if listed and self._parallel:
            yield from scan.skip("]")
        return True

    def _named(self, row: CallFormat, after_name: str) -> Parse[bool]:
        scan = self._scan
        start = scan.position
        # Where no marker comes before the name, only a tool of the request makes the text a call.
        unmarked = not (row.mark or row.before_name) and (bool(row.after_text) or not row.open)
        if unmarked and not (yield from self._at_tool_name()):
            return False
        if row.before_name[:1] in ("", "{") or (yield from scan.next_visible()) == row.before_name[0]:
            self._on_open(row, start)
        if not (yield from scan.skip_pattern(row.before_name)):
            return False
        yield from scan.next_visible()
        name = yield from self._name(after_name[:1] or "{")
        if not name or len(name) > _MAX_NAME_CHARS or not (yield from scan.peek()):
            return False
        if unmarked and name not in self._tools:
            return False
        if row.arguments in ("json", "gemma") and not row.after_text:
            yield from scan.before(("{", row.call_close.strip() or "{"))
        elif not (yield from scan.skip_pattern(row.around_name(name)[1])):
            return False
        if unmarked and row.arguments == "json" and (yield from scan.next_visible()) != "{":
            return False
        self._out.call(name)
        has_json = (yield from scan.next_visible()) == "{"
        if has_json and row.arguments == "gemma" and name not in self._strict:
            yield from gemma_arguments(scan, self._out.arguments)
        elif has_json:
            yield from scan.json_value(self._out.arguments)
        elif isinstance(row.arguments, Tags):
            parameters = self._tools.get(name, {})
            yield from tagged_arguments(
                scan, row, row.arguments, parameters, name in self._strict, self._out.arguments
            )
        elif isinstance(row.arguments, Elements):
            parameters = self._tools.get(name, {})
            yield from ElementReader(scan, row.arguments.prefix, parameters, self._out.arguments).arguments()
        elif row.arguments == "python":
            yield from python_arguments(scan, name in self._strict, self._out.arguments)
        elif not scan.ended:
            self._out.arguments("{}")
        return True

    def _name(self, end: str) -> Parse[str]:
        """A tool's name may itself hold `end`, the character that follows a name in this format."""
        name = (yield from self._scan.before(("\n", "<", "{", end))).strip()
        longer = [known for known in self._tools if known.startswith(name + end)]
        for known in sorted(longer, key=len, reverse=True):
            if (yield from self._scan.take(known.removeprefix(name) + end)):
                self._scan.position -= len(end)
                return known
        return name

    def _at_tool_name(self) -> Parse[bool]:
        for name in self._tools:
            if (yield from self._scan.take(name)):
                self._scan.position -= len(name)
                return True
        return False

    def _keyed_object(self, row: CallFormat) -> Parse[bool]:
        """`{NAME: ARGUMENTS}`."""
        scan = self._scan
        if not (yield from scan.skip("{")):
            return False
        self._on_open(row, scan.position)
        if (yield from scan.next_visible()) != '"':
            return False
        name = yield from self._value()
        if not name or not (yield from scan.skip(":")) or (yield from scan.next_visible()) != "{":
            return False
        self._out.call(name)
        yield from scan.json_value(self._out.arguments)
        yield from scan.skip("}")
        return True

    def _object(self, row: CallFormat) -> Parse[bool]:
        """Bare JSON counts as a call only if it names a tool of the request and has arguments."""
        if not row.name_key:
            return (yield from self._keyed_object(row))
        scan = self._scan
        bare = not row.trigger
        argument_keys = (row.arguments_key, *_ARGUMENT_KEYS)
        keys = (row.name_key, *_NAME_KEYS, *argument_keys, *_OTHER_KEYS)
        fields: dict[str, Any] = {}
        streamed = False
        if not (yield from scan.skip("{")):
            return False
        while (yield from scan.next_visible()) == '"':
            key = yield from self._value()
            key_end = scan.position
            names_tool = key == row.name_key and not streamed and fields.keys().isdisjoint(argument_keys)
            if names_tool and not bare:
                self._on_open(row, key_end)
            if not (yield from scan.skip(":")) or (bare and not streamed and key not in keys):
                return streamed
            known = whole_call(fields, row.name_key)
            if known and bare and known[0] not in self._tools:
                return False
            if known and key in argument_keys and not streamed and (yield from scan.next_visible()) == "{":
                self._out.call(known[0])
                streamed = True
                yield from scan.json_value(self._out.arguments)
            else:
                value = fields[str(key)] = yield from self._value()
                if names_tool and bare and isinstance(value, str) and value in self._tools:
                    self._on_open(row, key_end)
            yield from scan.skip(",")
        closed = yield from scan.skip("}")
        call = whole_call(fields, row.name_key, row.arguments_key)
        if streamed or not closed or call is None:
            return streamed
        has_arguments = any(key in fields for key in (*argument_keys, "function"))
        if bare and not (has_arguments and call[0] in self._tools):
            return False
        self._out.call(call[0])
        self._out.arguments(call[1])
        return True

    def _value(self) -> Parse[Any]:
        pieces: list[str] = []
        yield from self._scan.json_value(pieces.append)
        try:
            return strict_json("".join(pieces))
        except ValueError:
            return "".join(pieces)
