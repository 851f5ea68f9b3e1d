"""A tiny Llama in the layout that llama.cpp wrote from May to August 2023."""

import struct

import gguf

from backends.convert import native
from backends.convert.precision import file_type
from tests.support.tiny_models import write_wide_llama

_NAMES = {
    "token_embd": "tok_embeddings",
    "output_norm": "norm",
    "blk.": "layers.",
    "attn_norm": "attention_norm",
    "attn_output": "attention.wo",
    "attn_": "attention.w",
    "ffn_gate": "feed_forward.w1",
    "ffn_down": "feed_forward.w2",
    "ffn_up": "feed_forward.w3",
}


def write_twins(folder, quantization="q4_k_m"):
    """The same quantised weights as `twin.gguf`, and as the GGJT v3 file `old.ggmlv3.bin`."""
    twin, full = folder / "twin.gguf", write_wide_llama(folder / "full.gguf")
    native.quantize(full, twin, file_type(quantization), lambda *_: None)
    full.unlink()
    reader = gguf.GGUFReader(twin)
    facts = {name.removeprefix("llama."): field.contents() for name, field in reader.fields.items()}
    texts, width, heads = (
        facts["tokenizer.ggml.tokens"],
        facts["embedding_length"],
        facts["attention.head_count"],
    )
    sizes = (len(texts), width, 256, heads, facts["block_count"], width // heads, facts["general.file_type"])
    data = bytearray(b"tjgg" + struct.pack("<8I", 3, *sizes))
    for text, score in zip(texts, facts["tokenizer.ggml.scores"], strict=True):
        data += struct.pack("<I", len(_printed(text))) + _printed(text) + struct.pack("<f", score)
    for tensor in reader.tensors:
        name, shape = tensor.name, tensor.shape.tolist()
        for new, old in _NAMES.items():
            name = name.replace(new, old)
        data += struct.pack(f"<{3 + len(shape)}I", len(shape), len(name), tensor.tensor_type, *shape)
        data += name.encode()
        data += bytes(-len(data) % 32) + tensor.data.tobytes()
    (old_file := folder / "old.ggmlv3.bin").write_bytes(data)
    return twin, old_file


def _printed(text):
    if text.startswith("<0x"):
        return bytes.fromhex(text[3:5])
    return {"<unk>": " ⁇ ", "<s>": "", "</s>": ""}.get(text, text.replace("▁", " ")).encode()
