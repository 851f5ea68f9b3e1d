"""One config's keys, parsed, each with a status: honoured, ignored or wrong."""

import difflib
import reprlib
from dataclasses import dataclass, field
from typing import Any, Final, Literal

from gateway.catalog import yaml
from gateway.catalog.config.keys import IGNORED, KEYS, SECTIONS, SYNONYMS
from gateway.errors import YardError

Status = Literal["honoured", "ignored", "wrong"]
# Looking for a near key is slow, and a file with more unknown keys than this is not a config.
_MAX_HINTS: Final = 50
_EMPTY_IS_A_VALUE: Final = ("template.join_chat_messages_by_character",)


@dataclass(frozen=True)
class KeyStatus:
    key: str
    status: Status
    reason: str = ""
    line: int = 0

    @property
    def warning(self) -> str:
        return f"{self.key} is ignored: {self.reason}"


@dataclass
class ParsedConfig:
    """Filled by `parse_config`, then refined as the model is built. Keys are dotted."""

    where: str
    values: dict[str, Any] = field(default_factory=dict)
    statuses: dict[str, KeyStatus] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    text_lines: dict[str, int] = field(default_factory=dict)
    # For each unknown key, the known key that was probably meant.
    suggestions: dict[str, str] = field(default_factory=dict)
    # The values of keys that are not in the table, which a backend may yet take.
    unread: dict[str, Any] = field(default_factory=dict)
    # Warnings other than those for ignored keys.
    notes: list[str] = field(default_factory=list)
    failures: list[YardError] = field(default_factory=list)
    # A gallery entry takes keys from a file that was not read.
    is_incomplete: bool = False

    def line(self, key: str) -> int:
        return self.statuses[key].line if key in self.statuses else 0

    def place(self, key: str) -> str:
        return yaml.place(self.where, self.line(key))

    def default(self, key: str, value: Any, source: str) -> None:
        if key not in self.values and value is not None:
            self.values[key], self.sources[key] = value, source

    def adjust(self, key: str, value: Any, reason: str) -> None:
        """Replace the value that the config asked for, and warn about it."""
        self.notes.append(f"{self.place(key)}: {key} is {value}, not {self.values[key]}: {reason}")
        self.values[key] = value

    def honour(self, key: str) -> None:
        self.statuses[key] = KeyStatus(key, "honoured", line=self.line(key))

    def ignore(self, key: str, reason: str) -> None:
        self.values.pop(key, None)
        self.sources.pop(key, None)
        if key not in self.statuses or self.statuses[key].status != "wrong":
            self.statuses[key] = KeyStatus(key, "ignored", reason, self.line(key))

    def reject(self, key: str, cause: str, remedy: str) -> None:
        self.fail(key, yaml.config_error(self.where, self.line(key), f"{key}: {cause}", remedy), cause)

    def fail(self, key: str, error: YardError, reason: str) -> None:
        self.statuses[key] = KeyStatus(key, "wrong", reason, self.line(key))
        self.failures.append(error)

    def warnings(self) -> list[str]:
        return self.key_warnings() + self.notes

    def key_warnings(self) -> list[str]:
        """One warning for each ignored key."""
        ignored = [each for each in self.statuses.values() if each.status == "ignored"]
        return [f"{self.place(each.key)}: {each.warning}" for each in ignored]


def parse_config(config: dict[str, Any], where: str) -> ParsedConfig:
    parsed = ParsedConfig(where)
    _read_section(parsed, config, "")
    return parsed


def normal_key(key: object) -> str:
    """A key as the table spells it: `Context-Size` is `context_size`."""
    spelling = str(key).strip().lower().replace("-", "_").replace(" ", "_")[:80]
    return spelling if spelling.isprintable() else ascii(spelling)


def nearest_key(key: str) -> str | None:
    """The right key for one that is misspelt, misplaced or taken from another tool."""
    section, _, leaf = key.rpartition(".")
    leaf = leaf.replace("_", "")
    if leaf in SYNONYMS:
        return SYNONYMS[leaf]

    def likeness(known: str) -> tuple[float, bool]:
        known_section, _, known_leaf = known.rpartition(".")
        return difflib.SequenceMatcher(
            None, leaf, known_leaf.replace("_", "")
        ).ratio(), known_section == section

    best = max((known for known in (*KEYS, *sorted(SECTIONS)) if known != key), key=likeness)
    return best if likeness(best)[0] >= 0.7 else None


def _read_section(parsed: ParsedConfig, section: dict[str, Any], prefix: str) -> None:
    located = section if isinstance(section, yaml.Section) else yaml.Section()
    for spelling, value in section.items():
        key, line = prefix + normal_key(spelling), located.lines.get(spelling, 0)
        if spelling in located.repeated or key in parsed.statuses:
            parsed.notes.append(f"{yaml.place(parsed.where, line)}: {key} is set twice; the last one counts")
        if key in SECTIONS and (value is None or isinstance(value, dict)):
            _read_section(parsed, value or {}, f"{key}.")
            continue
        parsed.statuses[key] = KeyStatus(key, "honoured", line=line)
        parsed.text_lines[key] = located.text_lines.get(spelling, 0)
        if key in SECTIONS:
            parsed.reject(key, f"expected keys under it, not {reprlib.repr(value)}", "Indent them below it")
        elif key in KEYS:
            _read_value(parsed, key, value)
        else:
            parsed.unread[key] = value
            parsed.ignore(
                key, IGNORED.get(key) or IGNORED.get(key.rpartition(".")[2]) or _unknown(parsed, key)
            )


def _read_value(parsed: ParsedConfig, key: str, value: Any) -> None:
    parsed.values.pop(key, None)
    if value is None or (value == "" and key not in _EMPTY_IS_A_VALUE):
        return
    try:
        result = KEYS[key].parse(value)
    except ValueError as error:
        parsed.reject(key, f"{error}, not {reprlib.repr(value)}", "Correct the value")
    else:
        parsed.default(key, result, parsed.place(key))


def _unknown(parsed: ParsedConfig, key: str) -> str:
    if len(parsed.statuses) > len(KEYS) + _MAX_HINTS or not (nearest := nearest_key(key)):
        return "unknown key"
    parsed.suggestions[key] = nearest
    is_misplaced = nearest.rpartition(".")[2] == key.rpartition(".")[2]
    return f"{'misplaced' if is_misplaced else 'unknown'} key; did you mean {nearest}?"
