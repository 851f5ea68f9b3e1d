"""Validates a finished reply against a schema with keywords that no grammar can enforce."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final

import jsonschema
import referencing
import regex
from jsonschema import validators

from backends.prompt.budget import check_time
from backends.prompt.refusals import invalid, strict_json

# The check runs on the thread that serves every stream, and a schema can make it arbitrarily slow.
_TIMEOUT_S: Final = 0.5


class _MeteredObject(dict[str, Any]):
    """jsonschema has no deadline, so the schema that it examines keeps the request's."""

    def items(self) -> Any:
        return _in_time(super().items())


class _MeteredArray(list[Any]):
    def __getitem__(self, index: Any) -> Any:
        check_time()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        return _in_time(super().__iter__())


def _in_time(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        check_time()
        yield item


def _metered(value: Any) -> Any:
    if isinstance(value, dict):
        return _MeteredObject({key: _metered(item) for key, item in value.items()})
    return _MeteredArray(map(_metered, value)) if isinstance(value, list) else value


class Checker:
    def __init__(self, schema: Any, param: str) -> None:
        self._schema = schema
        self._param = param
        self._dialect = self._choose_dialect()

    def _choose_dialect(self) -> Any:
        """A schema that names no draft may be written in any."""
        drafts = (jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator)
        problems = []
        for draft in drafts:
            dialect: Any = validators.validator_for(self._schema, default=draft)
            try:
                dialect.check_schema(_metered(self._schema), format_checker=None)
            except jsonschema.SchemaError as error:
                problems.append(f"{error.message[:200]} at {error.json_path}")
            else:
                return dialect
        raise invalid(
            f"The schema in `{self._param}` is wrong: {problems[0]}", "Correct the schema", param=self._param
        )

    def check(self, reply: str) -> None:
        try:
            value = strict_json(reply)
            error = next(self._validator(value).iter_errors(value), None)
        except Exception as failure:  # Too slow, a bad pattern, a reference that leads nowhere.
            cause = (
                f"The reply could not be checked against the schema in `{self._param}`: {str(failure)[:200]}"
            )
            raise invalid(cause, "Simplify the schema", param=self._param) from None
        if error is not None:
            cause = (
                f"The model's reply broke `{error.validator}` at {error.json_path} "
                f"of the schema in `{self._param}`, a rule that can be checked only after generation"
            )
            raise invalid(cause, "Ask again, or remove that rule from the schema", param=self._param)

    def _validator(self, reply: Any) -> Any:
        deadline = time.thread_time() + _TIMEOUT_S
        keys = set(_keys(reply))

        def left_s() -> float:
            if (left := deadline - time.thread_time()) <= 0:
                raise TimeoutError("the check took too long")
            return left

        def matches(expression: str, text: str) -> bool:
            return regex.search(expression, text, timeout=left_s()) is not None

        def pattern(_: Any, expression: str, value: Any, __: Any) -> Iterator[jsonschema.ValidationError]:
            if isinstance(value, str) and not matches(expression, value):
                yield jsonschema.ValidationError(f"does not match {expression}")

        def timed(keyword: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *arguments: left_s() and keyword(*arguments)

        def with_plain_patterns(node: Any) -> Any:
            """jsonschema matches keys with `re`, which has no timeout, so a pattern becomes its matches."""
            if not isinstance(node, dict):
                return list(map(with_plain_patterns, node)) if isinstance(node, list) else node
            node = {key: with_plain_patterns(value) for key, value in node.items()}
            if isinstance(patterns := node.get("patternProperties"), dict):
                node["patternProperties"] = {
                    _one_of((key for key in keys if matches(expression, key)), index): value
                    for index, (expression, value) in enumerate(patterns.items())
                }
            return node

        keywords = {name: timed(keyword) for name, keyword in self._dialect.VALIDATORS.items()}
        bounded = validators.extend(self._dialect, keywords | {"pattern": pattern})  # type: ignore[no-untyped-call]
        # Without `$schema`, a reference to the root keeps these bounds. An empty registry never fetches.
        schema = {key: value for key, value in self._schema.items() if key != "$schema"}
        return bounded(with_plain_patterns(schema), registry=referencing.Registry())


def _keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _keys(item)


def _one_of(texts: Iterable[str], number: int) -> str:
    """A pattern for just these texts, which `number` keeps apart from any other for the same."""
    return rf"(?#{number})\A(?:{'|'.join(['(?!)', *map(re.escape, texts)])})\Z"
