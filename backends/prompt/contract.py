"""What an engine gives the prompt code, and what it gets back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from backends.protocol import worker_pb2 as pb


class Vocabulary(Protocol):
    """A model's tokenizer. Safe to call from any thread."""

    @property
    def size(self) -> int: ...

    @property
    def control_tokens(self) -> Mapping[str, int]:
        """Text to id of each token that plain tokenizing never yields, such as `<|im_end|>`."""

    @property
    def user_tokens(self) -> Mapping[str, int]:
        """Text to id of each user-defined token, such as `<tool_call>`. Plain tokenizing matches these."""

    @property
    def roles(self) -> Mapping[str, int]:
        """The ids that the model has for: bos, eos, eot, sep, fim_pre, fim_suf, fim_mid, fim_rep, fim_sep."""

    @property
    def adds_bos(self) -> bool: ...

    @property
    def longest_piece_bytes(self) -> int: ...

    def tokenize(self, text: str, *, parse_special: bool) -> list[int]:
        """Tokenize without adding BOS or EOS."""

    def piece(self, token: int) -> bytes:
        """The token's bytes; a control token gives its text."""

    def ends_generation(self, token: int) -> bool: ...

    def chat_template(self, name: str = "") -> str | None:
        """The Jinja template in the weights: the default one, or a named one such as `tool_use`."""


@dataclass(frozen=True, slots=True)
class Picture:
    data: bytes


# Gives the number of context cells that a picture takes.
PictureCost = Callable[[Picture], int]


class ReplyReader(Protocol):
    """Turns one choice's tokens into text, reasoning and tool calls. It runs on the engine's hot path."""

    @property
    def stopped(self) -> bool:
        """A stop string has ended the choice: feed no more, and call `finish`."""

    @property
    def reasoning_tokens(self) -> int: ...

    def feed(self, token: int) -> Sequence[pb.Delta]:
        """Take a generated token, other than the one that ends generation. `choice` is left unset."""

    def opened_call(self) -> str | None:
        """If a call has opened since the last time of asking, the text that a lazy grammar starts with."""

    def forced_close(self) -> str:
        """The markup that must come next if the reasoning budget is spent. Feed it all, then ask again."""

    def finish(self, *, cut_short: bool) -> Sequence[pb.Delta]:
        """Release what was held back. The last delta has the finish reason."""


@dataclass(frozen=True, slots=True)
class Prompt:
    # Never empty, within the context, and every id is in range.
    items: Sequence[int | Picture]
    # Makes the reader of one choice.
    reader: Callable[[], ReplyReader]
    # The model's defaults with the request laid over them.
    sampling: pb.Sampling
    trimmed_tokens: int = 0
    tool_format: str = ""
    # An llguidance grammar for the whole reply, thinking included, and the field to blame if it is bad.
    grammar: str | None = None
    grammar_param: str = ""
    # The grammar is that of one call, and applies each time that the reader says one has opened.
    is_lazy: bool = False
    # Given a test of whether a grammar compiles, makes this prompt with looser arguments where it must.
    loosen: "Callable[[Callable[[str], bool]], Prompt] | None" = None
    # The text that the engine sends before the reply, when the prompt is echoed.
    echo: str | None = None
    ignored: Sequence[str] = ()


def unheld_field(tool_name: str) -> str:
    """What the receipt lists as ignored for a call that is not held to the whole of its tool's schema."""
    # The name may be one that the model made up.
    return f"tools[name={tool_name[:128]}].parameters"
