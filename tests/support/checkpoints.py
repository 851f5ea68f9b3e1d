"""Tiny Hugging Face checkpoints with seeded random weights. Needs only numpy, so the oracle can use it."""

import itertools
import json
import string
import struct

import numpy as np

WIDTH, INNER, HEADS, LAYERS, VOCAB = 64, 96, 4, 2, 384
TEXT = "The theme: 12345 café,  naïve\n\n  THEN 🦙 there's the end"

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MERGES = [("t", "h"), ("th", "e"), ("_", "the"), ("e", "n"), ("1", "2"), ("12", "3"), ("4", "5"), ("m", "e")]
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def _added(token, text):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token, "content": text, "special": True, **flags}


def _frame(first, last, ids):
    single = [{"Sequence": {"id": "A", "type_id": 0}}]
    single = [{"SpecialToken": {"id": first, "type_id": 0}}, *single]
    single += [{"SpecialToken": {"id": last, "type_id": 0}}] if last else []
    tokens = {text: {"id": text, "ids": [ids[text]], "tokens": [text]} for text in (first, last) if text}
    # BERT marks the second text by its type, and RoBERTa by a second separator.
    second_type = int(last == "[SEP]")
    end = [{"SpecialToken": {"id": last, "type_id": second_type}}] if last else []
    pair = [*single, *([] if second_type else end), {"Sequence": {"id": "B", "type_id": second_type}}, *end]
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens}


def _tokenizer_files(markers, pieces, model, frame=None, **stages):
    ids = {text: n for n, text in enumerate(dict.fromkeys([*markers.values(), *pieces]))}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [_added(ids[text], text) for text in dict.fromkeys(markers.values())],
        "post_processor": frame and _frame(*frame, ids),
        "model": {"vocab": ids, **model},
        **stages,
    }
    settings = {f"{role}_token": text for role, text in markers.items()}
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": settings}


_LLAMA_MARKERS = {"unk": "<unk>", "bos": "<s>", "eos": "</s>"}
_ROBERTA_MARKERS = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>"}


def byte_level(digits=None, markers=_LLAMA_MARKERS, frame=None, ignore_merges=None):
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [chr(code) for code in (*printable, *range(256, 512 - len(printable)))]
    merges = [[part.replace("_", "Ġ") for part in pair] for pair in _MERGES]
    splitting = _BYTE_LEVEL
    if digits:
        pattern = {"Regex": _WORDS.replace("DIGITS", digits)}
        split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
        splitting = {"type": "Sequence", "pretokenizers": [split, _BYTE_LEVEL | {"use_regex": False}]}
    pieces = letters + ["".join(pair) for pair in merges]
    model = {"type": "BPE", "merges": merges}
    if ignore_merges is not None:
        # No merge leads to this word of TEXT, so the setting decides whether it is one token.
        pieces.append("Ġend")
        model["ignore_merges"] = ignore_merges
    return _tokenizer_files(markers, pieces, model, frame, pre_tokenizer=splitting)


def sentencepiece(as_model_file):
    merges = [[part.replace("_", "▁") for part in pair] for pair in _MERGES]
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["".join(pair) for pair in merges]
    pieces += ["▁", *string.ascii_letters, *string.digits]
    spaces = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    model = {"type": "BPE", "merges": merges, "byte_fallback": True, "unk_token": "<unk>"}
    normalizer = {"type": "Sequence", "normalizers": spaces}
    files = _tokenizer_files(_LLAMA_MARKERS, pieces, model, ("<s>", None), normalizer=normalizer)
    if as_model_file:
        files["tokenizer.model"] = _sentencepiece_model(files.pop("tokenizer.json")["model"]["vocab"])
    return files


def _sentencepiece_model(vocab):
    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    def piece(text, token):
        kind = 2 if token == 0 else 3 if token < 3 else 6 if token < 259 else 1
        return field(1, field(1, text.encode()) + b"\x15" + struct.pack("<f", -token) + bytes([0x18, kind]))

    # BPE with byte fallback, and spaces kept as they are.
    return (
        b"".join(itertools.starmap(piece, vocab.items()))
        + field(2, b"\x18\x02\x98\x02\x01")
        + field(3, b"\x20\x00")
    )


def wordpiece(lowercase):
    markers = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]"}
    letters = [*string.ascii_letters, *string.digits, "é"]
    pieces = [*letters, *(f"##{letter}" for letter in letters), *string.punctuation, "the", "The", "##me"]
    model = {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "lowercase": lowercase,
    }
    stages = {"normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}}
    return _tokenizer_files(markers, pieces, model, ("[CLS]", "[SEP]"), **stages)


def unigram():
    pieces = ["▁", *string.ascii_letters, *string.digits, "▁the", "me", "en", "\n"]
    scored = [[text, -10.0 + len(text)] for text in (*_ROBERTA_MARKERS.values(), *pieces)]
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    squeeze = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
    model = {"type": "Unigram", "unk_id": 3, "vocab": scored}
    return _tokenizer_files(
        _ROBERTA_MARKERS, pieces, model, ("<s>", "</s>"), pre_tokenizer=spaces, normalizer=squeeze
    )


def _layers(pattern, shapes, bias=lambda name: False, layers=LAYERS):
    found = {}
    for n, (name, shape) in itertools.product(range(layers), shapes.items()):
        found[f"{pattern}.{n}.{name}.weight"] = shape
        if bias(name):
            found[f"{pattern}.{n}.{name}.bias"] = shape[-1:] if "c_" in name else shape[:1]
    return found


_SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_hidden_layers": LAYERS,
}


def decoder(model_type, *, tied=False, head_size=WIDTH // HEADS, **config):
    shapes = {
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
        "self_attn.q_proj": (HEADS * head_size, WIDTH),
        "self_attn.k_proj": (2 * head_size, WIDTH),
        "self_attn.v_proj": (2 * head_size, WIDTH),
        "self_attn.o_proj": (WIDTH, HEADS * head_size),
        "mlp.gate_proj": (INNER, WIDTH),
        "mlp.up_proj": (INNER, WIDTH),
        "mlp.down_proj": (WIDTH, INNER),
    }
    if model_type == "qwen3":
        shapes |= {"self_attn.q_norm": (head_size,), "self_attn.k_norm": (head_size,)}
    if model_type == "olmo2":
        del shapes["input_layernorm"]
        shapes |= {"self_attn.q_norm": (HEADS * head_size,), "self_attn.k_norm": (2 * head_size,)}
        shapes |= {"post_feedforward_layernorm": (WIDTH,)}
    tensors = _layers(
        "model.layers",
        shapes,
        lambda name: model_type == "qwen2" and name.endswith(("q_proj", "k_proj", "v_proj")),
        config.get("num_hidden_layers", LAYERS),
    )
    tensors |= {"model.embed_tokens.weight": (VOCAB, WIDTH), "model.norm.weight": (WIDTH,)}
    tensors |= {} if tied else {"lm_head.weight": (VOCAB, WIDTH)}
    settings = {
        "num_key_value_heads": 2,
        "head_dim": head_size,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5,
    }
    return {"model_type": model_type, "tie_word_embeddings": tied, **_SIZES, **settings, **config}, tensors


def gpt2():
    shapes = {
        "ln_1": (WIDTH,),
        "ln_2": (WIDTH,),
        "attn.c_attn": (WIDTH, 3 * WIDTH),
        "attn.c_proj": (WIDTH, WIDTH),
    }
    shapes |= {"mlp.c_fc": (WIDTH, INNER), "mlp.c_proj": (INNER, WIDTH)}
    tensors = {
        "wte.weight": (VOCAB, WIDTH),
        "wpe.weight": (256, WIDTH),
        "ln_f.weight": (WIDTH,),
        "ln_f.bias": (WIDTH,),
    }
    config = {"n_embd": WIDTH, "n_inner": INNER, "n_head": HEADS, "n_layer": LAYERS, "n_positions": 256}
    return {"model_type": "gpt2", **config}, tensors | _layers("h", shapes, lambda name: True)


def encoder(model_type, **config):
    shapes = dict.fromkeys(("attention.output.LayerNorm", "output.LayerNorm"), (WIDTH,))
    shapes |= {
        f"attention.{name}": (WIDTH, WIDTH)
        for name in ("self.query", "self.key", "self.value", "output.dense")
    }
    shapes |= {"intermediate.dense": (INNER, WIDTH), "output.dense": (WIDTH, INNER)}
    tensors = _layers("encoder.layer", shapes, lambda name: True) | {
        "embeddings.word_embeddings.weight": (VOCAB, WIDTH),
        "embeddings.position_embeddings.weight": (130, WIDTH),
        "embeddings.token_type_embeddings.weight": (2, WIDTH),
        "embeddings.LayerNorm.weight": (WIDTH,),
        "embeddings.LayerNorm.bias": (WIDTH,),
    }
    return {
        "model_type": model_type,
        "max_position_embeddings": 130,
        "type_vocab_size": 2,
        **_SIZES,
        **config,
    }, tensors


def distilbert():
    shapes = dict.fromkeys(("sa_layer_norm", "output_layer_norm"), (WIDTH,))
    shapes |= {f"attention.{name}_lin": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
    shapes |= {"ffn.lin1": (INNER, WIDTH), "ffn.lin2": (WIDTH, INNER)}
    config, bert_shapes = encoder("distilbert")
    tensors = {
        name: shape for name, shape in bert_shapes.items() if "layer." not in name and "type" not in name
    }
    sizes = {"dim": WIDTH, "hidden_dim": INNER, "n_heads": HEADS, "n_layers": LAYERS}
    kept = {key: config[key] for key in ("model_type", "max_position_embeddings")}
    return kept | sizes, tensors | _layers("transformer.layer", shapes, lambda name: True)


def ranker(model_type, class_prefix, dense, output, **config):
    config, shapes = encoder(model_type, **config)
    prefix = model_type.removeprefix("xlm-")
    shapes = {f"{prefix}.{name}": shape for name, shape in shapes.items()}
    shapes |= {f"{dense}.weight": (WIDTH, WIDTH), f"{dense}.bias": (WIDTH,)}
    shapes |= {f"{output}.weight": (1, WIDTH), f"{output}.bias": (1,)}
    task = {"architectures": [f"{class_prefix}ForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    return config | task, shapes


_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1000.0}
_STRETCHED = {"original_max_position_embeddings": 64}

# For each name: config and tensor shapes, tokenizer files, the stored type and the number of shards.
CHECKPOINTS = {
    "llama2": (
        decoder("llama", rope_scaling={"type": "linear", "factor": 2.0}),
        sentencepiece(True),
        "F16",
        1,
    ),
    "llama3": (
        decoder("llama", tied=True, rope_theta=500000.0, rope_scaling=_LLAMA3 | _STRETCHED),
        byte_level(r"\p{N}{1,3}", frame=("<s>", None)),
        "BF16",
        3,
    ),
    "mistral": (decoder("mistral", head_size=32), sentencepiece(False), "BF16", 2),
    "qwen2": (decoder("qwen2", rope_parameters=_YARN | _STRETCHED), byte_level(r"\p{N}"), "BF16", 1),
    "qwen3": (decoder("qwen3", head_size=32, tied=True), byte_level(r"\p{N}"), "F32", 1),
    # The fourth layer has no RoPE.
    "smollm3": (
        decoder("smollm3", tied=True, num_hidden_layers=5, pad_token_id=0),
        byte_level(r"\p{N}{1,3}", ignore_merges=True),
        "BF16",
        2,
    ),
    "olmo2": (
        decoder("olmo2", rope_theta=500000),
        byte_level(r"\p{N}{1,3}", ignore_merges=False),
        "BF16",
        1,
    ),
    "gpt2": (gpt2(), byte_level(), "F32", 1),
    "bert": (encoder("bert"), wordpiece(lowercase=True), "F32", 1),
    "bert-cased": (encoder("bert"), wordpiece(lowercase=False), "F16", 1),
    "distilbert": (distilbert(), wordpiece(lowercase=True), "F32", 1),
    "roberta": (
        encoder("roberta", pad_token_id=1),
        byte_level(None, _ROBERTA_MARKERS, ("<s>", "</s>")),
        "F32",
        1,
    ),
    "xlm-roberta": (encoder("xlm-roberta", pad_token_id=1), unigram(), "F32", 1),
}
RANKERS = {
    "bert-ranker": (ranker("bert", "Bert", "bert.pooler.dense", "classifier"), wordpiece(True), "F32", 1),
    "xlm-roberta-ranker": (
        ranker("xlm-roberta", "XLMRoberta", "classifier.dense", "classifier.out_proj", pad_token_id=1),
        unigram(),
        "F32",
        1,
    ),
}


def write_checkpoint(folder, name, **config_changes):
    (config, shapes), files, stored_as, shards = (CHECKPOINTS | RANKERS)[name]
    # The legacy generator's stream is frozen, so the recorded figures stay valid.
    random = np.random.RandomState(0)
    tensors = {
        key: random.normal(key.endswith("weight"), 0.1, shape)
        if len(shape) == 1
        else random.normal(0, 1.5 * WIDTH**-0.5, shape)
        for key, shape in shapes.items()
    }
    files = {"config.json": {"vocab_size": VOCAB, **config, **config_changes}, **files}
    if shards == 1:
        files["model.safetensors"] = safetensors_bytes(tensors, stored_as)
    else:
        homes = {
            key: f"model-{n % shards + 1:05}-of-{shards:05}.safetensors" for n, key in enumerate(tensors)
        }
        files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": homes}
        for home in set(homes.values()):
            files[home] = safetensors_bytes({k: v for k, v in tensors.items() if homes[k] == home}, stored_as)
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        (folder / file).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def safetensors_bytes(tensors, stored_as):
    """The library cannot write bf16 from numpy."""
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        stored = values.astype("<f2" if stored_as == "F16" else "<f4")
        if stored_as == "BF16":
            stored = (stored.view("<u4") >> 16).astype("<u2")
        header[name] = {
            "dtype": stored_as,
            "shape": values.shape,
            "data_offsets": [len(data), len(data) + stored.nbytes],
        }
        data += stored.tobytes()
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data
