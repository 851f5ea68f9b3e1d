"""Chooses and compiles a model's templates."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Final, Protocol

from backends.errors import WorkerError
from backends.prompt.chat.turns import Conversation
from backends.prompt.contract import Vocabulary
from backends.prompt.encoder import guarded_tokens
from backends.prompt.escape import Escaper
from backends.prompt.formats import CallFormat
from backends.prompt.function_keys import FunctionKeys
from backends.prompt.thinking import HARMONY_THINKING, AnswerMarks, Thinking, thinking_in
from backends.protocol import worker_pb2 as pb

if TYPE_CHECKING:
    from backends.prompt.chat.go_chat import GoChat

_CHATML: Final = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' }}"
)
_TRANSCRIPT: Final = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n{% endfor %}Assistant:"
)


class ChatRenderer(Protocol):
    source: str

    @property
    def call_format(self) -> CallFormat: ...

    @property
    def has_native_calls(self) -> bool:
        """Whether `call_format` is the model's own, and not one that the prompt has to teach it."""

    @property
    def thinking(self) -> Thinking | None: ...

    @property
    def answer_marks(self) -> AnswerMarks: ...

    def reads(self, variable: str) -> bool:
        """Whether the template uses a variable, given by its Jinja name."""

    def render(self, chat: Conversation) -> str:
        """The chat, ending where the assistant's reply begins."""


class Templates:
    """A Jinja template that does not compile fails only chats: the model can still complete text."""

    def __init__(self, spec: pb.ModelSpec, vocabulary: Vocabulary | None, keys: FunctionKeys) -> None:
        prompt = spec.prompt
        self.warnings: list[str] = []
        # What ends the assistant's turn when the template is a stand-in.
        self.stops: tuple[str, ...] = ()
        self._vocabulary = vocabulary
        jinja = self._jinja_templates(spec)
        has_go_chat = "chat" in prompt.templates or "chat_message" in prompt.templates or bool(prompt.roles)
        self.uses_go = has_go_chat and not (prompt.use_tokenizer_template and jinja)
        if not self.uses_go and not jinja:
            jinja = [self._stand_in()]
        self._native_thinking = thinking_in(jinja[0].source) if jinja else None
        sources = [template.source for template in (*jinja, *prompt.templates.values())]
        source = "\n".join([*sources, *prompt.roles.values()])
        self.escaper = Escaper(guarded_tokens(vocabulary, source) if vocabulary else ())
        self.go: GoChat | None = None
        if prompt.templates or self.uses_go:
            from backends.prompt.chat import go_chat

            self.go = go_chat.GoChat(prompt, keys)
            self.warnings += self.go.warnings
        self._renderers: list[ChatRenderer | WorkerError]
        self._renderers = [self.go] if self.go and self.uses_go else [self._compile(each) for each in jinja]

    def renderer(self, has_tools: bool) -> ChatRenderer:
        chosen = self._renderers[-1 if has_tools else 0]
        if isinstance(chosen, WorkerError):
            raise WorkerError(chosen.code, chosen.cause, chosen.remedy)
        return chosen

    def tool_format(self) -> str:
        return "native" if self.renderer(has_tools=True).has_native_calls else "generic"

    def thinking(self, renderer: ChatRenderer) -> Thinking | None:
        """Go templates seldom mention thinking, so the template in the weights is asked too."""
        # Harmony's marks make sense only in a prompt of its own.
        native = None if self._native_thinking is HARMONY_THINKING else self._native_thinking
        return renderer.thinking or native

    def _jinja_templates(self, spec: pb.ModelSpec) -> list[pb.Template]:
        """The default template, and after it the one for tools if the weights have two."""
        if spec.prompt.jinja.source:
            return [spec.prompt.jinja]
        sources = (
            [self._vocabulary.chat_template(name) for name in ("", "tool_use")] if self._vocabulary else []
        )
        file = spec.weights_name or "the weights"
        return [pb.Template(source=source, file=file) for source in sources if source and "{" in source]

    def _stand_in(self) -> pb.Template:
        tokens = (
            {**self._vocabulary.control_tokens, **self._vocabulary.user_tokens} if self._vocabulary else {}
        )
        chatml = "<|im_start|>" in tokens and "<|im_end|>" in tokens
        self.stops = ("<|im_end|>", "<|im_start|>") if chatml else ("\nUser:", "\nSystem:", "\nAssistant:")
        form = "ChatML" if chatml else "a plain transcript"
        self.warnings.append(
            f"The model has no chat template, so chats are written as {form}. "
            "Set `template.chat` and `template.chat_message` if it was trained on another format."
        )
        return pb.Template(source=_CHATML if chatml else _TRANSCRIPT, file="the stand-in")

    def _compile(self, template: pb.Template) -> ChatRenderer | WorkerError:
        from backends.prompt.chat.jinja_chat import JinjaChat
        from backends.prompt.chat.sandbox import JinjaTemplate

        try:
            if template.is_ollama:
                from backends.prompt.gotemplate.ollama import OllamaTemplate

                return JinjaChat(OllamaTemplate(template), {})
            return JinjaChat(JinjaTemplate(template, self.escaper), self._token_texts())
        except WorkerError as error:
            self.warnings.append(str(error))
            return error

    def _token_texts(self) -> Mapping[str, str]:
        texts = {"bos_token": "", "eos_token": ""}
        if self._vocabulary:
            for role, token in self._vocabulary.roles.items():
                texts[f"{role}_token"] = self._vocabulary.piece(token).decode(errors="replace")
        return texts
