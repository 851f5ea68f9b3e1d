"""Finds a config's templates, in files or inline, and checks that they parse."""

import re
from collections.abc import Mapping
from typing import Final

from backends.errors import WorkerError
from backends.protocol import worker_pb2 as pb
from gateway.catalog import yaml
from gateway.catalog.config.keys import GO_TEMPLATES
from gateway.catalog.config.locations import Locator
from gateway.errors import YardError
from gateway.files import decode_text

_MAX_BYTES: Final = 1024**2
_TIGHT_TRIM: Final = re.compile(r"\{\{-(?=[.$])")
# Real galleries mix up these two kinds. LocalAI skips such a template, and the others take its place.
_FOREIGN: Final = {"chat_message": ".Input", "function": ".RoleName"}
_IMPLICIT: Final = ("chat", "completion", "edit")


def find_templates(locator: Locator, unwritten: Mapping[str, str]) -> dict[str, pb.Template]:
    """Templates by their key under `template`. `unwritten` has files that an install is yet to write."""
    found = {}
    for kind in (*GO_TEMPLATES, "jinja", "ollama"):
        key = f"template.{kind}"
        try:
            template = _find(locator, kind, unwritten)
            if template and kind == "jinja":
                _check_jinja(template)
            elif template:
                locator.parsed.notes += check_go_template(template)
        except YardError as error:
            locator.parsed.fail(key, error, error.cause)
        else:
            if template and (variable := _foreign_variable(kind, template)):
                locator.parsed.ignore(key, f"it reads {variable}, which a {kind} template does not have")
            elif template:
                found[kind] = template
    if (ollama := found.pop("ollama", None)) and "jinja" in found:
        locator.parsed.ignore("template.ollama", "template.jinja is used in its place")
    elif ollama:
        # It takes the place of the template in the weights, as a Jinja one does.
        ollama.is_ollama = True
        found["jinja"] = ollama
    return found


def _foreign_variable(kind: str, template: pb.Template) -> str | None:
    variable = _FOREIGN.get(kind)
    actions = (piece.partition("}}")[0] for piece in template.source.split("{{")[1:])
    return variable if variable and any(variable in re.split(r"[\s()|]", each) for each in actions) else None


def _find(locator: Locator, kind: str, unwritten: Mapping[str, str]) -> pb.Template | None:
    parsed, key = locator.parsed, f"template.{kind}"
    value = parsed.values.get(key)
    if value is None:
        if kind not in _IMPLICIT or not (weights := parsed.values.get("parameters.model")):
            return None
        if template := _from_file(locator, f"{weights}.tmpl", unwritten):
            parsed.default(key, weights, template.file)
        return template
    if "{{" in value or "{%" in value:
        return pb.Template(source=value, file=parsed.where, first_line=parsed.text_lines.get(key) or 1)
    suffix = ".jinja" if kind == "jinja" else ".tmpl"
    name = value.strip().replace("\\", "/")
    if not locator.allows(key, name):
        return None
    for candidate in (name + suffix, name) if name.lower().endswith((suffix, ".j2")) else (name + suffix,):
        if template := _from_file(locator, candidate, unwritten):
            return template
    # Taken as a template, such a name would replace every prompt with itself.
    parsed.ignore(key, f"there is no file {name.removesuffix(suffix)[:80] + suffix!r} in the models folder")
    return None


def _from_file(locator: Locator, name: str, unwritten: Mapping[str, str]) -> pb.Template | None:
    if name in unwritten:
        return pb.Template(source=unwritten[name], file=f"{locator.parsed.where}: {name}", first_line=1)
    path = locator.folder / name
    if not locator.watch.exists(path):
        return None
    return pb.Template(source=decode_text(locator.watch.read(path, _MAX_BYTES)), file=str(path), first_line=1)


def check_go_template(template: pb.Template) -> list[str]:
    """Raise YardError, with file and line, unless this Go template can be rendered. Returns warnings.

    Go refuses `{{-.Input}}`, yet real galleries have it, since LocalAI skips a template that fails. Its
    meaning is plain, so the template is corrected in place.
    """
    if not (error := _syntax_error(template)):
        return []
    if not (tight := _TIGHT_TRIM.search(template.source)):
        raise error
    line = template.first_line + template.source.count("\n", 0, tight.start())
    template.source = _TIGHT_TRIM.sub("{{- ", template.source)
    if error := _syntax_error(template):
        raise error
    return [f"{yaml.place(template.file, line)}: Go needs a space after `{{{{-`; read as if it had one"]


def _syntax_error(template: pb.Template) -> YardError | None:
    # Most folders have no Go template, and the gateway starts sooner without the parser.
    from backends.prompt.gotemplate import check_template

    try:
        check_template(template)
    except WorkerError as error:
        return YardError("model_config_invalid", error.cause, error.remedy)
    return None


def _check_jinja(template: pb.Template) -> None:
    from backends.prompt.chat.sandbox import JinjaTemplate
    from backends.prompt.escape import Escaper

    try:
        JinjaTemplate(template, Escaper(()))
    except WorkerError as error:
        raise YardError("model_config_invalid", error.cause, error.remedy) from None
