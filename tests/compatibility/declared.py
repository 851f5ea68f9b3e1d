"""The part of the public surface that is read from tables and classes. Facts are `(subject, fact)`."""

import importlib
import inspect
import pkgutil

import click
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

import backends.protocol
from backends.base import Backend, SerialBackend
from backends.call import Call
from backends.errors import WorkerError
from backends.media.options import HONOURED
from backends.protocol import worker_pb2 as pb
from gateway.catalog.backends import BUILT_IN, NAMES
from gateway.catalog.config import keys, options
from gateway.cli import main
from gateway.errors import STATUS
from gateway.settings import localai, sources

# The worker's shell uses these; a backend does not.
_SHELL_ONLY = {"Call.__init__", "Call.take", "Call.cancel", "Call.urgent"}


def facts():
    yield from ((f"error {code}", f"status {status}") for code, status in STATUS.items())
    yield from _command(main, "llamayard")
    yield from _settings()
    yield from _yaml()
    yield from _protos()
    yield from _backend_interface()


def _command(command, name):
    subject, context = f"cli {name}", click.Context(command)
    yield subject, "exists"
    arguments = [param for param in command.params if isinstance(param, click.Argument)]
    for position, argument in enumerate(arguments, 1):
        yield subject, f"argument {position}"
        if argument.nargs == -1:
            yield subject, f"argument {position} repeats"
        if argument.required:
            yield subject, f"requires argument {position}"
    for option in (param for param in command.params if isinstance(param, click.Option)):
        for flag in (*option.opts, *option.secondary_opts):
            yield subject, f"flag {flag}" if option.is_flag else f"flag {flag} VALUE"
            if option._flag_needs_value:
                yield subject, f"flag {flag}"
            for choice in getattr(option.type, "choices", ()):
                yield subject, f"flag {flag} {choice}"
        if option.required:
            yield subject, f"requires {option.opts[0]}"
    for child in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from _command(command.get_command(context, child), f"{name} {child}")


def _settings():
    yield from (("setting names", f"prefix {prefix!r}") for prefix in sources.PREFIXES)
    yield from (("setting files", name) for name in sources.ENV_FILES)
    yield from ((f"setting {name}", "accepted") for name in sources.NAMES)
    yield from ((f"setting {name}", "honoured") for name in localai.SWITCHES)
    for row in sources.ROWS.values():
        yield f"setting {row.name}", "honoured"
        yield from ((f"setting {row.name}", f"alias {alias}") for alias in row.aliases)


def _yaml():
    yield from ((f"yaml key {name}", "accepted") for name in (*keys.KEYS, *keys.IGNORED))
    for name, key in keys.KEYS.items():
        yield from ((f"yaml key {name}", f"honoured by {backend}") for backend in key.backends or BUILT_IN)
    for backend, names in {**HONOURED, "llama": (*options._LLAMA, *options._AS_KEYS)}.items():
        yield from ((f"yaml option {name}", f"honoured by {backend}") for name in names)
    yield from ((f"yaml backend {name}", f"runs on {backend.name}") for name, backend in NAMES.items())
    yield from ((f"yaml gallery key {name}", "accepted") for name in keys.ENTRY_KEYS)


def _protos():
    for found in pkgutil.iter_modules(backends.protocol.__path__):
        module = importlib.import_module(f"backends.protocol.{found.name}")
        subject = f"import {module.__name__}"
        yield subject, "exists"
        if file := getattr(module, "DESCRIPTOR", None):
            yield from (
                (subject, f"offers {name}") for name, item in vars(module).items() if inspect.isclass(item)
            )
            yield from _types(file.message_types_by_name, file.enum_types_by_name)
            for service in file.services_by_name.values():
                yield from ((f"proto rpc {rpc.full_name}", _rpc(rpc)) for rpc in service.methods)


def _types(messages, enums):
    for enum in enums.values():
        yield from ((f"proto enum {enum.full_name}", f"{each.name} = {each.number}") for each in enum.values)
    for message in messages.values():
        yield f"proto message {message.full_name}", "exists"
        yield from ((f"proto message {message.full_name}", _field(field)) for field in message.fields)
        yield from _types(message.nested_types_by_name, message.enum_types_by_name)


def _field(field):
    named = field.message_type or field.enum_type
    kind = named.full_name if named else FieldDescriptorProto.Type.Name(field.type)[len("TYPE_") :].lower()
    # An optional field is the only member of a oneof with a leading underscore.
    oneof = field.containing_oneof.name if field.containing_oneof else ""
    label = "repeated " if field.is_repeated else "optional " if oneof.startswith("_") else ""
    group = f" in oneof {oneof}" if oneof and not label else ""
    return f"{label}{kind} {field.name} = {field.number}{group}"


def _rpc(rpc):
    asked, answered = ("stream " * streams for streams in (rpc.client_streaming, rpc.server_streaming))
    return f"({asked}{rpc.input_type.full_name}) returns ({answered}{rpc.output_type.full_name})"


def _backend_interface():
    for kind in (Backend, SerialBackend, Call, WorkerError):
        subject = f"import {kind.__module__}.{kind.__name__}"
        yield from ((subject, f"extends {base.__name__}") for base in kind.__mro__[1:-1])
        yield from ((subject, f"requires {name}") for name in getattr(kind, "__abstractmethods__", ()))
        for name, member in inspect.getmembers(kind):
            is_offered = name == "__init__" or not (name.startswith("_") or hasattr(Exception, name))
            if is_offered and f"{kind.__name__}.{name}" not in _SHELL_ONLY:
                yield subject, f"offers {name}"
                if inspect.isfunction(member):
                    yield from _signature(f"{subject}.{name}", member)
    for example in (Call(pb.Request()), WorkerError("code", "cause", "remedy")):
        subject = f"import {type(example).__module__}.{type(example).__name__}"
        yield from ((subject, f"offers {name}") for name in vars(example) if not name.startswith("_"))
    for alias in {"Progress", "Events"} & vars(backends.base).keys():
        yield "import backends.base", f"offers {alias}"


def _signature(subject, function):
    yield subject, "is a coroutine" if inspect.iscoroutinefunction(function) else "is a function"
    for position, parameter in enumerate(list(inspect.signature(function).parameters.values())[1:], 1):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"parameter {position}"
        yield subject, f"{place} {parameter.name}"
        if parameter.default is parameter.empty:
            yield subject, f"requires {parameter.name}"
        else:
            yield subject, f"default {parameter.name}={parameter.default!r}"
