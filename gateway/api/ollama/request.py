"""Chat and generate requests, and their translation. The Go client sends zero values for unset fields."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Annotated, Any, Final, Literal

from pydantic import BeforeValidator, Field, model_validator

from backends.protocol import worker_pb2 as pb
from gateway.api.common.attachments import Attachments
from gateway.api.common.fields import (
    INT32_MAX,
    MAX_MESSAGES,
    MAX_PICTURES,
    MAX_TOOLS,
    SamplingFields,
    Stops,
    TokenIds,
    TopLogprobs,
    Weight,
    Window,
    invalid,
    schema_constraint,
)
from gateway.api.common.foreign import Foreign, OrForeign
from gateway.api.common.tools import (
    BudgetFields,
    Function,
    function_tool,
    offer_tools,
    past_call,
    set_reasoning_budget,
)
from gateway.api.http.body import Body
from gateway.api.ollama.common import KeepAlive, trims_by_default
from gateway.catalog import Model

_WHOLE_NUMBERS: Final = (
    "top_k",
    "repeat_last_n",
    "seed",
    "mirostat",
    "num_predict",
    "num_keep",
    "num_ctx",
    "dry_allowed_length",
    "dry_penalty_last_n",
)


class Options(SamplingFields):
    temperature: Weight | None = None
    num_predict: int | None = None
    num_keep: Window | None = None
    stop: Stops = Field([])
    num_ctx: int | None = None
    # These belong to the config: they would change how a model that all callers share is run.
    num_batch: int | None = None
    num_gpu: int | None = None
    num_thread: int | None = None
    use_mmap: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _cut_floats(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: fields[name] for name in _WHOLE_NUMBERS if isinstance(fields.get(name), float)}
        return fields | {name: int(value) for name, value in given.items() if abs(value) < 2**63}

    def widen(self, model: Model) -> Model:
        """`num_ctx` may raise a default context size, but never lowers it: all callers share the worker."""
        llama, trained = model.spec.llama, model.facts.number("context_length") if model.facts else 0
        wanted = min(self.num_ctx or 0, trained, llama.kv_pool or trained)
        if not model.context_is_default or wanted <= llama.context_size:
            return model
        spec = deepcopy(model.spec)
        spec.llama.context_size = wanted
        return replace(model, spec=spec)

    def unmet(self, model: Model, context_size: int) -> Iterator[str]:
        """The load-time options that ask for something other than what is in effect."""
        llama = model.spec.llama
        met: dict[str, tuple[int, ...]] = {
            "num_ctx": (0, context_size),
            "num_batch": (0, llama.batch),
            "num_thread": (0, model.spec.threads),
            "num_gpu": (llama.gpu_layers if llama.HasField("gpu_layers") else -1,),
            "use_mmap": (llama.mmap or not llama.HasField("mmap"),),
        }
        return (
            f"options.{name}" for name, values in met.items() if getattr(self, name) not in (None, *values)
        )


class InferenceRequest(BudgetFields):
    model: str = ""
    stream: bool = True
    format: dict[str, Any] | str = ""
    options: Options = Field({}, validate_default=True)
    keep_alive: KeepAlive = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    truncate: bool | None = None
    shift: bool = False
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    def job(self, model: Model) -> pb.Generate:
        """Build the job without its input, which the caller adds."""
        options = self.options
        open_ended = options.num_predict is not None and options.num_predict <= 0
        return pb.Generate(
            sampling=options.sampling(INT32_MAX if open_ended else options.num_predict, options.stop),
            constraint=self._constraint(),
            top_logprobs=self.top_logprobs if self.logprobs else None,
            trim=trims_by_default(model) if self.truncate is None else self.truncate,
            stream=self.stream,
            n_keep=None if options.num_keep in (None, -1) else options.num_keep,
        )

    def new_chat(self) -> pb.Chat:
        think = None if self.think is None else bool(self.think)
        chat = pb.Chat(think=think, reasoning_effort=self.think if isinstance(self.think, str) else "")
        set_reasoning_budget(chat, *self.budgets)
        return chat

    def _constraint(self) -> pb.Constraint | None:
        if isinstance(self.format, dict):
            return schema_constraint(self.format, "format")
        if self.format not in ("", "json"):
            raise invalid(
                f"invalid format {self.format[:80]!r}", 'Use "json" or a JSON Schema object', param="format"
            )
        return schema_constraint(None, "format") if self.format else None

    def ignored(self) -> list[str]:
        asked = {
            "shift": self.shift,
            "top_logprobs": self.top_logprobs and not self.logprobs,
            "options.num_keep": self.options.num_keep == -1,
        }
        return self.unknown() + [name for name, unmet in asked.items() if unmet]


class CalledFunction(Body):
    index: int = 0
    name: str
    arguments: dict[str, Any] | str = ""


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


Images = Annotated[list[str], Field(max_length=MAX_PICTURES)]
Role = Annotated[
    Literal["system", "developer", "user", "assistant", "tool"],
    BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
]


class Message(Body):
    role: Role
    content: str = ""
    thinking: str = ""
    images: Images = Field([])
    tool_calls: list[ToolCall] = Field([], max_length=MAX_TOOLS)
    tool_name: str = ""
    tool_call_id: str = ""

    def translate(self, attachments: Attachments, path: str) -> pb.Message:
        return pb.Message(
            role=self.role,
            parts=_parts(self.content, self.images, attachments, f"{path}.images"),
            name=self.tool_name,
            reasoning=self.thinking,
            tool_calls=[past_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls],
            tool_call_id=self.tool_call_id,
        )


def _parts(text: str, images: list[str], attachments: Attachments, path: str) -> list[pb.Part]:
    parts = [attachments.from_base64(image, f"{path}[{index}]") for index, image in enumerate(images)]
    return [*parts, pb.Part(text=text)]


class Tool(Body):
    type: Literal["function", ""] = "function"
    function: Function


class ChatRequest(InferenceRequest):
    messages: list[Message] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[OrForeign[Tool]] = Field([], max_length=MAX_TOOLS)

    def translate(self, model: Model, attachments: Attachments) -> pb.Generate:
        job, chat = self.job(model), self.new_chat()
        for index, message in enumerate(self.messages):
            chat.messages.append(message.translate(attachments, f"messages[{index}]"))
        last = self.messages[-1]
        chat.continue_last = last.role == "assistant" and not last.tool_calls
        offer_tools(chat, (function_tool(tool.function) for tool in self.tools if isinstance(tool, Tool)))
        job.chat.CopyFrom(chat)
        return job

    def ignored(self) -> list[str]:
        return super().ignored() + [
            f"tools[type={tool.type}]" for tool in self.tools if isinstance(tool, Foreign)
        ]


class GenerateRequest(InferenceRequest):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    images: Images = Field([])
    context: TokenIds = Field([])

    def translate(self, model: Model, attachments: Attachments) -> pb.Generate:
        if self.template:
            remedy = "Put it in the model's config, or fill it in yourself and set raw"
            raise invalid("A request cannot supply a template", remedy, param="template")
        job = self.job(model)
        job.return_tokens = not self.raw
        infills = bool(self.suffix) or self._means_empty_suffix(model)
        if self.raw or infills or "chat" not in model.abilities:
            job.completion.CopyFrom(self._completion(infills))
            return job
        job.chat.CopyFrom(self.new_chat())
        job.chat.context.extend(self.context)
        if self.system:
            job.chat.messages.add(role="system", parts=[pb.Part(text=self.system)])
        job.chat.messages.add(role="user", parts=_parts(self.prompt, self.images, attachments, "images"))
        return job

    def ignored(self) -> list[str]:
        # Only the chat template can switch thinking on or off.
        names = ("think", *BudgetFields.model_fields) if self.raw or self.suffix else ()
        return super().ignored() + [name for name in names if getattr(self, name) is not None]

    def _means_empty_suffix(self, model: Model) -> bool:
        """An editor sends one at a file's end. Ollama's Go client always does, beside an empty template."""
        sent = self.model_fields_set
        is_for_chat = self.system or self.context or self.images or self.think or self.format
        can_infill = model.backend == "llama" and "infill" in model.abilities
        return can_infill and "suffix" in sent and "template" not in sent and not (self.raw or is_for_chat)

    def _completion(self, infills: bool) -> pb.Completion:
        for name in ("system", "context", "images"):
            if getattr(self, name):
                cause = f"{name} needs the chat template, which raw mode and suffix do not use"
                raise invalid(cause, f"Leave out {name}, or raw and suffix", param=name)
        suffix = self.suffix if infills else None
        return pb.Completion(prompt=pb.Input(text=self.prompt), suffix=suffix, raw=self.raw)
