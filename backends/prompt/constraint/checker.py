"""Validates a finished reply against a schema with keywords that no grammar can enforce."""

import time
from collections.abc import Iterator
from typing import Any, Final

import jsonschema
import referencing
import regex
from jsonschema import validators

from backends.prompt.refusals import invalid, strict_json

# The check runs on the thread that serves every stream, and a schema can make it arbitrarily slow.
_TIMEOUT_S: Final = 0.5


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
                dialect.check_schema(self._schema, format_checker=None)
            except jsonschema.SchemaError as error:
                problems.append(f"{error.message[:200]} at {error.json_path}")
            else:
                return dialect
        raise invalid(
            f"The schema in `{self._param}` is wrong: {problems[0]}", "Correct the schema", param=self._param
        )

    def check(self, reply: str) -> None:
        try:
            error = next(self._validator().iter_errors(strict_json(reply)), None)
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

    def _validator(self) -> Any:
        deadline = time.thread_time() + _TIMEOUT_S

        def pattern(_: Any, expression: str, value: Any, __: Any) -> Iterator[jsonschema.ValidationError]:
            if isinstance(value, str) and not regex.search(expression, value, timeout=_TIMEOUT_S):
                yield jsonschema.ValidationError(f"does not match {expression}")

        def reference(*arguments: Any) -> Iterator[jsonschema.ValidationError]:
            if time.thread_time() > deadline:
                raise TimeoutError("the check took too long")
            yield from self._dialect.VALIDATORS["$ref"](*arguments)

        bounded = validators.extend(self._dialect, {"pattern": pattern, "$ref": reference})  # type: ignore[no-untyped-call]
        # Without `$schema`, a reference to the root keeps these bounds. An empty registry never fetches.
        schema = {key: value for key, value in self._schema.items() if key != "$schema"}
        return bounded(schema, registry=referencing.Registry())
