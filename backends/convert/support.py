"""What can be converted, judged from names and config.json alone. The gateway imports this module."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Final, Literal

Config = Mapping[str, Any]
# The phases that the converter reports. The gateway passes them on as the phase of an install.
Phase = Literal["converting", "quantizing"]

QUANTIZATIONS: Final = (
    *("f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s"),
    *("q4_1", "q4_0", "iq4_xs", "iq4_nl", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k"),
)

SNAPSHOT_PATTERNS: Final = (
    "model*.safetensors",
    "model.safetensors.index.json",
    "config.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "modules.json",
    "*_Pooling/config.json",
)

# The `model_type` of config.json, and the family that converts it.
FAMILIES: Final = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "smollm3": "smollm3",
    "olmo2": "olmo2",
    "gpt2": "gpt2",
    "bert": "bert",
    "distilbert": "bert",
    "roberta": "bert",
    "xlm-roberta": "bert",
    "idefics3": "smolvlm",
    "smolvlm": "smolvlm",
    "whisper": "whisper",
}

# Dynamic scaling changes nothing within the trained context, which is all that a GGUF promises.
_ROPE_TYPES: Final = ("default", "dynamic", "linear", "yarn", "llama3")
_GELU: Final = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_OTHER_TASKS: Final = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")


def wanted_files(names: Iterable[str]) -> list[str]:
    """Pick from a repository's listing the files that a conversion reads."""
    wanted = [name for name in names if any(_matches(name, pattern) for pattern in SNAPSHOT_PATTERNS)]
    if "model.safetensors" in wanted:
        return [name for name in wanted if name == "model.safetensors" or ".safetensors" not in name]
    return wanted


def is_checkpoint(names: Collection[str]) -> bool:
    """Whether a listing has the config and the safetensors that a conversion needs."""
    return "config.json" in names and any(name.endswith(".safetensors") for name in wanted_files(names))


def _matches(name: str, pattern: str) -> bool:
    return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)


def family(config: Config) -> str | None:
    return FAMILIES.get(str(config.get("model_type")))


def kind(config: Config) -> str:
    """A first guess; the conversion's result also takes the chat template and pooling into account."""
    match family(config):
        case "whisper":
            return "transcription"
        case "bert":
            return "rerank" if is_classifier(config) else "embeddings"
        case "gpt2":
            return "completion"
    return "chat"


def is_classifier(config: Config) -> bool:
    return _class_name(config).endswith("ForSequenceClassification")


def text_config(config: Config) -> Config:
    """The language model's settings, which a vision model nests."""
    nested = config.get("text_config")
    return {"model_type": "llama", **nested} if isinstance(nested, dict) else config


def rope_settings(config: Config) -> dict[str, Any]:
    """The rope settings in one shape, whichever version of transformers wrote them."""
    found = config.get("rope_parameters") or config.get("rope_scaling")
    rope = dict(found) if isinstance(found, dict) else {}
    rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    default_theta = 2000000.0 if family(config) == "smollm3" else 10000.0
    rope.setdefault("rope_theta", config.get("rope_theta") or default_theta)
    return rope


def refusal(config: Config) -> str | None:
    """Say why this model cannot be converted faithfully, or None if it can."""
    if (name := family(config)) is None:
        return (
            f"The converter does not know the model type {config.get('model_type')!r}; "
            f"it knows {', '.join(FAMILIES)}"
        )
    if config.get("quantization_config"):
        return "The weights are already quantised (GPTQ, AWQ, FP8 or the like); conversion needs plain ones"
    if _class_name(config).endswith(_OTHER_TASKS) or (is_classifier(config) and not _is_reranker(config)):
        return (
            f"This {_class_name(config)} is not a language model, an embedding model or a one-score reranker"
        )
    if name == "whisper":
        return None
    if name == "smollm3" and not _skips_rope_in_every_fourth_layer(config):
        return (
            "llama.cpp leaves RoPE out of every fourth layer of a smollm3 model, "
            "but no_rope_layers or no_rope_layer_interval in config.json names other layers"
        )
    return _layer_refusal(text_config(config), _GELU if name in ("bert", "gpt2") else ("silu", "swish"))


def _layer_refusal(config: Config, activations: tuple[str, ...]) -> str | None:
    allowed: Mapping[str, tuple[object, ...]] = {
        "model_type": tuple(FAMILIES),
        "hidden_act": activations,
        "activation": activations,
        "activation_function": activations,
        "position_embedding_type": ("absolute",),
        "partial_rotary_factor": (1,),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "use_sliding_window": (False,),
        "rope_type": _ROPE_TYPES,
    }
    settings = {**config, **rope_settings(config)}
    for key, values in allowed.items():
        if settings.get(key) is not None and settings[key] not in values:
            return f"config.json has {key}: {settings[key]!r}, which llama.cpp cannot run for this model type"
    return None


def _skips_rope_in_every_fourth_layer(config: Config) -> bool:
    # Despite its name, no_rope_layers holds 1 for a layer that uses RoPE.
    if isinstance(uses_rope := config.get("no_rope_layers"), list):
        return all(bool(uses) == (layer % 4 != 0) for layer, uses in enumerate(uses_rope, 1))
    return config.get("no_rope_layer_interval") in (None, 4)


def _is_reranker(config: Config) -> bool:
    labels = config.get("id2label")
    count = len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)
    # DistilBERT's head uses ReLU, which llama.cpp's ranking head does not offer.
    return count == 1 and family(config) == "bert" and config["model_type"] != "distilbert"


def _class_name(config: Config) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""
