"""The pieces that llguidance grammars are written from: literals, free text and JSON."""

import json
import re
from typing import Any, Final

from backends.prompt.budget import check_time
from backends.prompt.contract import Vocabulary
from backends.prompt.escape import Escaper
from backends.prompt.refusals import invalid
from backends.prompt.reply.arguments import dump

# One space after a comma or a colon and none elsewhere: the model has no whitespace to choose or to loop on,
# and all of the punctuation and keys can be appended without sampling.
_JSON_STYLE: Final = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_TEXT: Final = "/(?s:.*)/"
_DEFINITIONS: Final = ("$defs", "definitions")
# Each argument that has a reference gets a copy of its tool's definitions.
_MAX_SCHEMA_CHARS: Final = 32 << 20


class SpecialTokens:
    """The tokens that llguidance matches by id and never as text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        markers = {
            text: token for text, token in vocabulary.user_tokens.items() if text[:1] + text[-1:] == "<>"
        }
        self.ids = {**markers, **vocabulary.control_tokens}
        self._finder = Escaper(self.ids)

    def split(self, text: str) -> list[str | int]:
        parts: list[str | int] = []
        position = 0
        for start, end in self._finder.find(text):
            parts += [text[position:start], self.ids[text[start:end]]]
            position = end
        return [part for part in (*parts, text[position:]) if part != ""]


def regex(text: str) -> str:
    return re.sub(r"[^\w]", lambda char: f"\\x{{{ord(char[0]):x}}}", text)


def without(text: str) -> str:
    return f"~/(?s:.*){regex(text)}(?s:.*)/"


def sequence(parts: list[str | int]) -> str:
    return " ".join(f"<[{part}]>" if isinstance(part, int) else dump(part) for part in parts)


class GrammarRules:
    def __init__(self, special: SpecialTokens) -> None:
        self._special = special
        self._rules: list[str] = []
        self._others: list[dict[str, Any]] = []
        self._schema_chars = 0

    def _grammar(self, start: str) -> str:
        lark = "\n".join([f"start: {start}", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._others]})

    def _rule(self, body: str, options: str = "") -> str:
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _lexeme(self, body: str) -> str:
        name = f"T{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _literal(self, text: str) -> str:
        return sequence(self._special.split(text))

    def _json(self, schema: dict[str, Any]) -> str:
        check_time()
        schema = {**schema, "x-guidance": _JSON_STYLE}
        text = json.dumps({key: value for key, value in schema.items() if key not in _DEFINITIONS})
        if '"$ref"' in text:
            text = json.dumps(schema)
        self._schema_chars += len(text)
        if self._schema_chars > _MAX_SCHEMA_CHARS:
            cause = f"The tools' schemas make a grammar of more than {_MAX_SCHEMA_CHARS} characters"
            raise invalid(cause, "Give each tool only the `$defs` that it uses", param="tools")
        return self._rule(f"%json {text}")

    def _text_through(self, marker: str) -> str:
        """Free text and then `marker`. Text that spelt it would move the parser on before the grammar."""
        parts = self._special.split(marker)
        if all(isinstance(part, str) for part in parts):
            return self._rule(f"{ANY_TEXT} {dump(marker)}", "[lazy]")
        lead = parts.pop(0) if isinstance(parts[0], str) else ""
        text = self._lexeme(f"/(?s:.*){regex(str(lead))}/ & {without(marker)}")
        return f"{text} {sequence(parts)}"
