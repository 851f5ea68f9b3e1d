"""Go's `text/template`, with the part of Sprig that suits a prompt."""

import math
from typing import Any

from backends.errors import WorkerError
from backends.prompt.escape import restore
from backends.prompt.gotemplate.lexer import TemplateError
from backends.prompt.gotemplate.parser import parse
from backends.prompt.gotemplate.runner import Runner
from backends.protocol import worker_pb2 as pb


class GoTemplate:
    """A parsed template. Raises WorkerError, naming the file and the line."""

    def __init__(self, template: pb.Template) -> None:
        self._origin = template
        try:
            self._bodies = parse(template.source.removeprefix("\ufeff"))
        except TemplateError as error:
            raise self._failure(error) from None

    def render(self, data: Any, timeout_s: float = math.inf) -> str:
        try:
            return Runner(self._bodies, timeout_s).render(data)
        except TemplateError as error:
            raise self._failure(error) from None

    def _failure(self, error: TemplateError) -> WorkerError:
        place = f"{self._origin.file or 'the config'}:{max(self._origin.first_line, 1) + error.line - 1}"
        cause = f"{place}: {restore(error.problem)[:300]}"
        return WorkerError("template_failed", cause, "Correct the template")


def check_template(template: pb.Template) -> None:
    GoTemplate(template)
