"""What llama.cpp's cache takes for a token, a window and a sequence, summed over a GGUF header's layers.

The gateway imports this, so it loads no native code.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from backends.protocol import worker_pb2 as pb

# llama.cpp's limit. A header that claims more does not load.
_MAX_LAYERS = 512
# Bytes for each cached number: a block of 32 shares one or two 16-bit scales.
_CACHE_BYTES = {"f32": 4, "q8_0": 34 / 32, "q5_1": 24 / 32, "q5_0": 22 / 32, "q4_1": 20 / 32}
_CACHE_BYTES |= {"q4_0": 18 / 32, "iq4_nl": 18 / 32}
# Recurrent state is always f32.
_STATE_BYTES = 4


@dataclass(frozen=True, slots=True)
class _WindowPattern:
    """One layer in each `period` has full attention, and the others have a window."""

    period: int
    full_first: bool = False
    # The window of a header that gives none.
    default_window: int = 0
    # llama.cpp uses this in place of any window but 0.
    fixed_window: int = 0


# Patterns that are in llama.cpp's source. Other architectures have a window only if their header lists its
# layers: llama.cpp ignores the `sliding_window` of Mistral and Phi-3, for example.
_WINDOW_PATTERNS = {
    "afmoe": _WindowPattern(4),
    "cohere2": _WindowPattern(4),
    "cohere2moe": _WindowPattern(4, full_first=True),
    "exaone-moe": _WindowPattern(4),
    "exaone4": _WindowPattern(4, default_window=4096),
    "gemma2": _WindowPattern(2, default_window=4096),
    "gemma3": _WindowPattern(6),
    "gemma3n": _WindowPattern(5),
    "gpt-oss": _WindowPattern(2),
    "laguna": _WindowPattern(4, full_first=True),
    "limite": _WindowPattern(4),
    "llama4": _WindowPattern(4, default_window=8192, fixed_window=8192),
    "mellum": _WindowPattern(4),
    "muse-glimmer": _WindowPattern(4),
    "olmo2": _WindowPattern(4),
    "plamo3": _WindowPattern(8),
    "ricursive": _WindowPattern(5),
    "smallthinker": _WindowPattern(4, full_first=True, fixed_window=4096),
}
# Only the 32B size of EXAONE 4 has a window, and llama.cpp fixes Gemma 3n's layers with their own KV.
_EXAONE4_WINDOWED_LAYERS, _GEMMA3N_KV_LAYERS = 64, 20
# The default `full_attention_interval`: one layer in so many has attention, and the others are recurrent.
_ATTENTION_INTERVALS = {"qwen3next": 4, "qwen35": 4, "qwen35moe": 4, "qwen4exp": 4, "minimax-01": 8}
# Every layer has both attention and a recurrent state.
_PARALLEL_HYBRIDS = ("falcon-h1", "inkling2", "inkling2_loop", "zaya1")


@dataclass(frozen=True, slots=True)
class CacheCosts:
    # One cell of the KV pool, in the layers with full attention.
    token_bytes: float = 0
    # One cell in the sliding-window layers, and the window in tokens. Both are 0 without such layers.
    window_token_bytes: float = 0
    window: int = 0
    # The recurrent layers of one sequence id.
    state_bytes: int = 0
    # One cell in the layers of an MTP head, which have a context of their own when they are used.
    mtp_token_bytes: float = 0

    @classmethod
    def of(cls, architecture: str, metadata: Mapping[str, Any], llama: pb.LlamaSpec) -> Self:
        """The costs of a decoder. `metadata` has the header's numbers and per-layer lists, by full key."""
        layers = _Layers(architecture, {**metadata, **_overridden(llama)}, llama)
        full = windowed = 0.0
        states = 0
        for n in range(layers.count):
            is_recurrent = layers.is_recurrent(n)
            states += is_recurrent
            if n >= layers.with_own_kv or (is_recurrent and architecture not in _PARALLEL_HYBRIDS):
                continue
            if layers.has_window(n):
                windowed += layers.cell_bytes(n)
            else:
                full += layers.cell_bytes(n)
        mtp = sum(map(layers.cell_bytes, range(layers.count, layers.count_with_mtp)))
        state_bytes = states * layers.state_numbers() * _STATE_BYTES
        return cls(full, windowed, layers.window if windowed else 0, state_bytes, mtp)

    @property
    def sequence_bytes(self) -> float:
        """What a sequence id takes however short its text is: a window of cells, and a recurrent state."""
        return self.window * self.window_token_bytes + self.state_bytes

    def total_bytes(self, cells: int, window_cells: int, states: int) -> float:
        return cells * self.token_bytes + window_cells * self.window_token_bytes + states * self.state_bytes


def _overridden(llama: pb.LlamaSpec) -> dict[str, int]:
    entries = (entry.partition("=int:") for entry in llama.overrides)
    return {key: int(value) for key, _, value in entries if value.isdecimal() and len(value) <= 10}


class _Layers:
    """A header's layers, read as llama.cpp reads them. A damaged value counts as absent."""

    def __init__(self, architecture: str, metadata: Mapping[str, Any], llama: pb.LlamaSpec) -> None:
        self._architecture = architecture
        self._metadata = metadata
        self._llama = llama
        # A looped model runs its layers several times, with a cache for each time.
        blocks = self._number("block_count") * (self._number("num_loops") or 1)
        self.count_with_mtp = min(_MAX_LAYERS, blocks)
        self.count = max(0, self.count_with_mtp - self._number("nextn_predict_layers"))
        # Later layers read the cache of earlier ones.
        self.with_own_kv = self.count - self._number("attention.shared_kv_layers")
        if architecture == "gemma3n":
            self.with_own_kv = _GEMMA3N_KV_LAYERS
        self.window = self._window()

    def _value(self, key: str) -> Any:
        return self._metadata.get(f"{self._architecture}.{key}")

    def _number(self, key: str, layer: int = 0, default: int = 0) -> int:
        value = self._value(key)
        if isinstance(value, list | tuple):
            value = value[layer % len(value)] if value else None
        return value if isinstance(value, int) and 0 <= value < 2**32 else default

    def _window(self) -> int:
        pattern = _WINDOW_PATTERNS.get(self._architecture, _WindowPattern(1))
        window = self._number("attention.sliding_window", default=pattern.default_window)
        if self._architecture == "exaone4" and self.count != _EXAONE4_WINDOWED_LAYERS:
            return 0
        return (pattern.fixed_window or window) if window else 0

    def has_window(self, layer: int) -> bool:
        key = "attention.sliding_window_pattern"
        if not self.window:
            return False
        if isinstance(self._value(key), list | tuple):
            return bool(self._number(key, layer))
        if pattern := _WINDOW_PATTERNS.get(self._architecture):
            period = self._number(key, default=pattern.period)
            return not period or layer % period != (0 if pattern.full_first else period - 1)
        return self._architecture == "lfm2"

    def _kv_heads(self, layer: int) -> int:
        return self._number("attention.head_count_kv", layer, self._number("attention.head_count", layer))

    def is_recurrent(self, layer: int) -> bool:
        if self._architecture in _PARALLEL_HYBRIDS or self._number("wkv.head_size"):
            return True
        if self._value("attention.recurrent_layers") is not None:
            return bool(self._number("attention.recurrent_layers", layer))
        usual = _ATTENTION_INTERVALS.get(self._architecture, 0)
        if interval := self._number("full_attention_interval", default=usual):
            return (layer + 1) % interval != 0
        # Nemotron-H has a third kind of layer, which is only a feed-forward network.
        is_nemotron = self._architecture.startswith("nemotron_h")
        return not self._kv_heads(layer) and not (is_nemotron and self._number("feed_forward_length", layer))

    def _head_size(self, key: str, layer: int) -> int:
        usual = self._number("embedding_length") // (self._number("attention.head_count", layer) or 1)
        size = self._number(key, default=usual)
        return self._number(f"{key}_swa", default=size) if self.has_window(layer) else size

    def _values(self, layer: int) -> int:
        return self._kv_heads(layer) * self._head_size("attention.value_length", layer)

    def cell_bytes(self, layer: int) -> float:
        llama = self._llama
        if not (heads := self._kv_heads(layer)):
            return 0
        keys, values = heads * self._head_size("attention.key_length", layer), self._values(layer)
        if self._number("attention.indexer.types", layer, default=1):
            # Sparse attention also caches the keys that it picks cells by.
            keys += self._number("attention.indexer.key_length")
        if self._number("attention.key_length_mla"):
            # Latent attention reads its values from the keys.
            values = 0
        elif llama.HasField("flash_attention") and not llama.flash_attention:
            # Without flash attention, every layer's values are padded to the widest layer's.
            values = max(map(self._values, range(self.count_with_mtp)))
        key_bytes = keys * _CACHE_BYTES.get(llama.cache_type_k, 2)
        return key_bytes + values * _CACHE_BYTES.get(llama.cache_type_v, 2)

    def state_numbers(self) -> int:
        """The size of one recurrent layer's state, with the inputs that its convolution keeps."""
        number = self._number
        width, kept = number("embedding_length"), max(0, number("ssm.conv_kernel") - 1)
        if size := number("wkv.head_size"):
            return width * (size + number("token_shift_count", default=2))
        if length := number("shortconv.l_cache"):
            return width * (length - 1)
        if size := number("kda.head_dim"):
            return number("attention.head_count") * size * (size + 3 * (kept or 3))
        if self._architecture == "minimax-01":
            return number("attention.head_count") * self._head_size("attention.key_length", 0) ** 2
        inner, state = number("ssm.inner_size"), number("ssm.state_size")
        return inner * state + kept * (inner + 2 * number("ssm.group_count") * state)
