"""Every key of a model config, once: how it is read, which backends use it, and where it goes."""

from dataclasses import dataclass
from typing import Final

from gateway.catalog.config import values as v


@dataclass(frozen=True)
class Key:
    parse: v.Parser
    # The field of ModelSpec that takes the value as it is; empty if code decides what to do with it.
    target: str = ""
    # The built-in backends that use it; empty for all.
    backends: tuple[str, ...] = ()


def _llama(parse: v.Parser, target: str = "") -> Key:
    return Key(parse, target, ("llama",))


# More layers than any model has.
ALL_EXPERTS: Final = 9999
GO_TEMPLATES: Final = ("chat", "chat_message", "completion", "edit", "function", "multimodal")
_CACHE_TYPE: Final = v.choice("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl")
_TOKENS: Final = v.positive(v.integer())
_FACTOR: Final = v.nonzero(v.number(0))
_TEXTS: Final = v.listed(v.text)
_PATTERNS: Final = v.listed(v.pattern)
_REWRITES: Final = v.listed(v.rewrite)
FILES: Final = v.listed(v.record("filename", "uri", optional=("sha256",)))

KEYS: Final = {
    "name": Key(v.word),
    "description": Key(v.text),
    "backend": Key(v.word),
    "parameters.model": Key(v.word),
    "download_files": Key(FILES),
    "alias": Key(v.word),
    "aliases": Key(v.aliases),
    "base": Key(v.word),
    "disabled": Key(v.boolean),
    "known_usecases": Key(v.listed(v.usecase)),
    "options": Key(v.options),
    # Life cycle
    "threads": Key(v.nonzero(v.integer(0, 1024)), "threads"),
    "parallel": Key(v.nonzero(v.integer(0, 4096)), "parallel"),
    "keep_alive": Key(v.duration),
    "pinned": Key(v.boolean),
    "replicas": Key(v.integer(1, 1024)),
    # Context and memory
    "context_size": _llama(v.nonzero(v.integer()), "llama.context_size"),
    "kv_pool": _llama(v.nonzero(v.integer(0)), "llama.kv_pool"),
    "overflow": _llama(v.choice("error", "trim")),
    "parameters.batch": _llama(v.nonzero(v.integer(0)), "llama.batch"),
    "parameters.n_keep": _llama(v.integer(-1)),
    "mmap": _llama(v.boolean, "llama.mmap"),
    "mmlock": _llama(v.boolean, "llama.mlock"),
    "repack": _llama(v.boolean, "llama.repack"),
    "attention_kernel": _llama(v.boolean, "llama.attention_kernel"),
    "flash_attention": _llama(v.switch, "llama.flash_attention"),
    "cache_type_k": _llama(_CACHE_TYPE, "llama.cache_type_k"),
    "cache_type_v": _llama(_CACHE_TYPE, "llama.cache_type_v"),
    # GPU
    "gpu_layers": Key(v.layers, "llama.gpu_layers"),
    "gpu_required": Key(v.boolean, "llama.gpu_required"),
    "n_cpu_moe": _llama(v.integer(0, ALL_EXPERTS), "llama.n_cpu_moe"),
    "main_gpu": _llama(v.integer(0), "llama.main_gpu"),
    "tensor_split": _llama(v.shares, "llama.tensor_split"),
    "no_kv_offloading": _llama(v.boolean, "llama.no_kv_offload"),
    # Positions
    "parameters.rope_freq_base": _llama(_FACTOR, "llama.rope_freq_base"),
    "parameters.rope_freq_scale": _llama(_FACTOR, "llama.rope_freq_scale"),
    "rope_scaling": _llama(v.choice("none", "linear", "yarn"), "llama.rope_scaling"),
    "yarn_ext_factor": _llama(v.positive(v.number()), "llama.yarn_ext_factor"),
    "yarn_attn_factor": _llama(v.positive(v.number()), "llama.yarn_attn_factor"),
    "yarn_beta_fast": _llama(v.positive(v.number()), "llama.yarn_beta_fast"),
    "yarn_beta_slow": _llama(v.positive(v.number()), "llama.yarn_beta_slow"),
    # What is loaded beside the weights
    "embeddings": _llama(v.boolean, "llama.embeddings"),
    "reranking": _llama(v.boolean, "llama.reranking"),
    "mmproj": _llama(v.word),
    "lora_adapter": _llama(v.word),
    "lora_scale": _llama(v.nonzero(v.number())),
    "lora_adapters": _llama(v.listed(v.word)),
    "lora_scales": _llama(v.listed(v.number())),
    "overrides": _llama(v.listed(v.override), "llama.overrides"),
    # Shortcuts
    "prompt_cache_all": _llama(v.boolean, "llama.prefix_cache"),
    "speculation": _llama(v.boolean, "llama.speculation"),
    "jump_forward": _llama(v.boolean, "llama.jump_forward"),
    "draft_model": _llama(v.word),
    "n_draft": _llama(v.nonzero(v.integer(0)), "llama.n_draft"),
    # Sampling
    "parameters.temperature": _llama(v.number(0), "sampling.temperature"),
    "parameters.top_p": _llama(v.number(0), "sampling.top_p"),
    "parameters.top_k": _llama(v.number(-(2**31), 2**31 - 1), "sampling.top_k"),
    "parameters.min_p": _llama(v.number(0, 1), "sampling.min_p"),
    "parameters.typical_p": _llama(_FACTOR, "sampling.typical_p"),
    "parameters.max_tokens": _llama(_TOKENS, "sampling.max_tokens"),
    "parameters.repeat_penalty": _llama(_FACTOR, "sampling.repeat_penalty"),
    "parameters.repeat_last_n": _llama(v.nonzero(v.integer(-1)), "sampling.repeat_last_n"),
    "parameters.frequency_penalty": _llama(v.number(), "sampling.frequency_penalty"),
    "parameters.presence_penalty": _llama(v.number(), "sampling.presence_penalty"),
    "parameters.dry_multiplier": _llama(v.number(0, 1000), "sampling.dry_multiplier"),
    "parameters.dry_base": _llama(v.number(1, 1000), "sampling.dry_base"),
    "parameters.dry_allowed_length": _llama(v.integer(0), "sampling.dry_allowed_length"),
    "parameters.dry_penalty_last_n": _llama(v.integer(-1), "sampling.dry_penalty_last_n"),
    "parameters.dry_sequence_breakers": _llama(v.breakers, "sampling.dry_sequence_breakers"),
    "parameters.xtc_probability": _llama(v.number(0, 1), "sampling.xtc_probability"),
    "parameters.xtc_threshold": _llama(v.number(0, 1), "sampling.xtc_threshold"),
    "parameters.seed": Key(v.integer(-1, 2**63 - 1), "sampling.seed", ("llama", "diffusion")),
    "parameters.ignore_eos": _llama(v.boolean, "sampling.ignore_eos"),
    "parameters.echo": _llama(v.boolean, "prompt.echo"),
    "mirostat": _llama(v.integer(0, 2), "sampling.mirostat"),
    "mirostat_tau": _llama(_FACTOR, "sampling.mirostat_tau"),
    "mirostat_eta": _llama(_FACTOR, "sampling.mirostat_eta"),
    "stopwords": _llama(_TEXTS, "sampling.stop"),
    "grammar": _llama(v.text, "prompt.grammar"),
    # Prompts and replies
    **{f"template.{name}": _llama(v.text) for name in (*GO_TEMPLATES, "jinja", "ollama")},
    "template.use_tokenizer_template": _llama(v.boolean, "prompt.use_tokenizer_template"),
    "template.join_chat_messages_by_character": _llama(v.text, "prompt.join_messages_by"),
    "template.reply_prefix": _llama(v.text, "prompt.reply_prefix"),
    "roles": _llama(v.roles, "prompt.roles"),
    "system_prompt": _llama(v.text, "prompt.system_prompt"),
    "cutstrings": _llama(_PATTERNS, "prompt.cutstrings"),
    "extract_regex": _llama(_PATTERNS, "prompt.extract_regex"),
    "trimspace": _llama(_TEXTS, "prompt.trimspace"),
    "trimsuffix": _llama(_TEXTS, "prompt.trimsuffix"),
    # Thinking
    "reasoning_effort": _llama(v.choice("none", "minimal", "low", "medium", "high", "xhigh", "max")),
    "reasoning_budget": _llama(v.integer(-1)),
    "reasoning.disable": _llama(v.boolean),
    "reasoning.disable_reasoning": _llama(v.boolean),
    # Tools
    "function.disable_no_action": _llama(v.boolean),
    "function.no_action_function_name": _llama(v.text),
    "function.no_action_description_name": _llama(v.text),
    "function.function_name_key": _llama(v.text),
    "function.function_arguments_key": _llama(v.text),
    "function.automatic_tool_parsing_fallback": _llama(v.boolean),
    "function.response_regex": _llama(_PATTERNS),
    "function.json_regex_match": _llama(_PATTERNS),
    "function.argument_regex": _llama(_PATTERNS),
    "function.argument_regex_key_name": _llama(v.text),
    "function.argument_regex_value_name": _llama(v.text),
    "function.capture_llm_results": _llama(_PATTERNS),
    "function.replace_llm_results": _llama(_REWRITES),
    "function.replace_function_results": _llama(_REWRITES),
    "function.grammar.disable": _llama(v.boolean),
    "function.grammar.parallel_calls": _llama(v.boolean),
    "function.grammar.mixed_mode": _llama(v.boolean),
    "function.grammar.disable_parallel_new_lines": _llama(v.boolean),
    "function.grammar.no_mixed_free_string": _llama(v.boolean),
    "function.grammar.prefix": _llama(v.text),
    "function.grammar.schema_type": _llama(v.text),
    "function.grammar.triggers": _llama(v.listed(v.record("word"))),
    # Audio and images
    "parameters.language": Key(v.word, "media.language", ("whisper",)),
    "parameters.translate": Key(v.boolean, "media.translate", ("whisper",)),
    "tts.voice": Key(v.word, "media.voice", ("piper",)),
    "step": Key(v.nonzero(v.integer(0, 1000)), "media.steps", ("diffusion",)),
    "cfg_scale": Key(_FACTOR, "media.cfg_scale", ("diffusion",)),
}

_VLLM_KEYS: Final = (
    *("quantization", "load_format", "dtype", "gpu_memory_utilization", "enforce_eager", "swap_space"),
    *("max_model_len", "tensor_parallel_size", "disable_log_stats", "limit_mm_per_prompt", "engine_args"),
)
_OTHER_BACKEND: Final = "it is for a backend that llamayard does not have"
_GGML_ONLY: Final = "a GGUF header holds this; it matters only to `llamayard convert`"
_SAVED_CACHE: Final = "prefixes are saved under STATE_PATH for every model"
_NOTE: Final = "it only describes the model"
_CALL_GRAMMAR: Final = "it tunes LocalAI's own tool grammar"

# LocalAI's keys that do nothing here, and why.
IGNORED: Final = {
    "f16": "the KV cache is 16-bit already, and this never chose the GPU; see cache_type_k and gpu_layers",
    "low_vram": "llama.cpp no longer has this mode; lower gpu_layers, or set no_kv_offloading",
    "numa": "start the server under numactl to choose a NUMA policy",
    "cuda": "the GPU is used whenever the build has one; see gpu_layers",
    "debug": "set DEBUG for the server",
    "ngqa": _GGML_ONLY,
    "rms_norm_eps": _GGML_ONLY,
    "lora_base": "an adapter applies to the weights in parameters.model",
    "prompt_cache_path": _SAVED_CACHE,
    "prompt_cache_ro": _SAVED_CACHE,
    "parameters.tfz": "llama.cpp no longer has tail-free sampling",
    "parameters.tokenizer": "a GGUF file holds its own tokenizer",
    "cutwords": "LocalAI never read it either; cutstrings deletes text from replies",
    "template.image": "LocalAI no longer reads it either; see template.multimodal",
    "function.return_name_in_function_response": "LocalAI no longer reads it either",
    "grpc": "LOAD_TIMEOUT bounds the wait for a backend",
    "trust_remote_code": "llamayard never runs a model's own code",
    **dict.fromkeys(("license", "usage", "known_input_modalities", "known_output_modalities"), _NOTE),
    **dict.fromkeys(
        _VLLM_KEYS,
        "it is a setting of vLLM, and is sent only to a backend in EXTERNAL_GRPC_BACKENDS",
    ),
    **dict.fromkeys(("artifacts", "diffusers", "pii_detection", "type", "pipeline"), _OTHER_BACKEND),
    **dict.fromkeys(
        ("reasoning.disable_reasoning_tag_prefill", "reasoning.thinking_start_tokens", "reasoning.tag_pairs"),
        "the markers of a thought are read from the chat template",
    ),
    "reasoning.strip_reasoning_only": "thinking always goes to reasoning_content",
    "tts.voice_cloning": _OTHER_BACKEND,
    "function.grammar.expect_strings_after_json": _CALL_GRAMMAR,
    "function.grammar.properties_order": _CALL_GRAMMAR,
}

SECTIONS: Final = frozenset(key.rpartition(".")[0] for key in KEYS) - {""}

# The keys of a gallery entry or definition, apart from the config that it holds.
ENTRY_KEYS: Final = frozenset(
    (
        *("name", "id", "url", "variant", "variants", "convert"),
        *("config_file", "overrides", "files", "prompt_templates"),
        *("size", "description", "license", "urls", "icon", "tags", "last_checked"),
    )
)
PROMPT_TEMPLATES: Final = v.listed(v.record("name", optional=("content",)))

# What other tools call our keys, without underscores. Spelling alone would not find these.
SYNONYMS: Final = {
    **dict.fromkeys(("nbatch", "batchsize", "numbatch"), "parameters.batch"),
    **dict.fromkeys(("nctx", "numctx", "ctx", "ctxsize", "context", "contextlength"), "context_size"),
    **dict.fromkeys(("ngl", "ngpulayers", "numgpu"), "gpu_layers"),
    **dict.fromkeys(("cpumoe", "cmoe", "ncmoe"), "n_cpu_moe"),
    **dict.fromkeys(("npredict", "numpredict", "maxnewtokens"), "parameters.max_tokens"),
    **dict.fromkeys(("stop", "stops"), "stopwords"),
    **dict.fromkeys(("file", "weights", "modelpath", "path"), "parameters.model"),
    **dict.fromkeys(("useextrabufts", "noextrabufts", "norepack"), "repack"),
    "temp": "parameters.temperature",
    "repetitionpenalty": "parameters.repeat_penalty",
    "system": "system_prompt",
    **dict.fromkeys(("think", "thinking", "enablethinking"), "reasoning.disable"),
    **dict.fromkeys(("thinkingbudget", "budgettokens", "budget"), "reasoning_budget"),
    "effort": "reasoning_effort",
    **dict.fromkeys(("from", "extends", "basemodel"), "base"),
    "lora": "lora_adapter",
    "chattemplate": "template.jinja",
    "params": "parameters",
}
