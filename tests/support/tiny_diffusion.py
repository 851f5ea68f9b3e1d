"""Checkpoints with random weights that stable-diffusion.cpp really runs. As a script, it writes one: PATH.

FLUX is the one family whose width, depth and decoder the library all reads from the file.
"""

import math
import sys

import numpy as np
from safetensors.numpy import save_file

# One attention head, and the narrowest decoder that group normalization allows.
WIDTH, DECODER_WIDTH = 128, 32


class Tensors(dict):
    def __init__(self):
        super().__init__()
        self._noise = np.random.default_rng(0).standard_normal(100_003)

    def random(self, name, *shape):
        noise = (self._noise / math.sqrt(math.prod(shape[1:]))).astype(np.float16)
        self[name] = np.resize(np.roll(noise, len(self) * 997), shape)

    def layer(self, name, inputs, outputs, *kernel):
        self.random(f"{name}.weight", outputs, inputs, *kernel)
        self[f"{name}.bias"] = np.zeros(outputs, np.float32)

    def norm(self, name, size):
        self[f"{name}.weight"], self[f"{name}.bias"] = np.ones(size, np.float32), np.zeros(size, np.float32)


def write_checkpoint(path, text_encoder=True):
    """A transformer of two blocks and a decoder, 10 MB together, and a text encoder of 246 MB."""
    tensors = Tensors()
    _transformer(tensors, "model.diffusion_model")
    _decoder(tensors, "first_stage_model.decoder")
    if text_encoder:
        _text_encoder(tensors, "text_encoders.clip_l.transformer.text_model")
    save_file(tensors, path)
    return path


def write_text_encoder(path):
    tensors = Tensors()
    _text_encoder(tensors, "text_model")
    save_file(tensors, path)
    return path


def _text_encoder(tensors, prefix):
    """CLIP ViT-L/14, whose size the library fixes."""
    tensors.random(f"{prefix}.embeddings.token_embedding.weight", 49408, 768)
    tensors.random(f"{prefix}.embeddings.position_embedding.weight", 77, 768)
    tensors.norm(f"{prefix}.final_layer_norm", 768)
    for index in range(12):
        layer = f"{prefix}.encoder.layers.{index}"
        for name in ("q_proj", "k_proj", "v_proj", "out_proj"):
            tensors.layer(f"{layer}.self_attn.{name}", 768, 768)
        tensors.layer(f"{layer}.mlp.fc1", 768, 3072)
        tensors.layer(f"{layer}.mlp.fc2", 3072, 768)
        tensors.norm(f"{layer}.layer_norm1", 768)
        tensors.norm(f"{layer}.layer_norm2", 768)


def _transformer(tensors, prefix):
    w = WIDTH
    layers = {
        "img_in": (64, w),
        "txt_in": (4096, w),
        "time_in.in_layer": (256, w),
        "time_in.out_layer": (w, w),
        "vector_in.in_layer": (768, w),
        "vector_in.out_layer": (w, w),
        "single_blocks.0.modulation.lin": (w, 3 * w),
        "single_blocks.0.linear1": (w, 7 * w),
        "single_blocks.0.linear2": (5 * w, w),
        "final_layer.adaLN_modulation.1": (w, 2 * w),
        "final_layer.linear": (w, 64),
    }
    for stream in ("double_blocks.0.img", "double_blocks.0.txt"):
        layers |= {
            f"{stream}_mod.lin": (w, 6 * w),
            f"{stream}_attn.qkv": (w, 3 * w),
            f"{stream}_attn.proj": (w, w),
        }
        layers |= {f"{stream}_mlp.0": (w, 4 * w), f"{stream}_mlp.2": (4 * w, w)}
    for name, sizes in layers.items():
        tensors.layer(f"{prefix}.{name}", *sizes)
    for block in ("double_blocks.0.img_attn", "double_blocks.0.txt_attn", "single_blocks.0"):
        for role in ("query", "key"):
            tensors[f"{prefix}.{block}.norm.{role}_norm.scale"] = np.ones(w, np.float32)


def _decoder(tensors, prefix):
    def residual(name, inputs, outputs):
        tensors.norm(f"{name}.norm1", inputs)
        tensors.layer(f"{name}.conv1", inputs, outputs, 3, 3)
        tensors.norm(f"{name}.norm2", outputs)
        tensors.layer(f"{name}.conv2", outputs, outputs, 3, 3)
        if inputs != outputs:
            tensors.layer(f"{name}.nin_shortcut", inputs, outputs, 1, 1)

    width = 4 * DECODER_WIDTH
    tensors.layer(f"{prefix}.conv_in", 16, width, 3, 3)
    residual(f"{prefix}.mid.block_1", width, width)
    residual(f"{prefix}.mid.block_2", width, width)
    tensors.norm(f"{prefix}.mid.attn_1.norm", width)
    for name in ("q", "k", "v", "proj_out"):
        tensors.layer(f"{prefix}.mid.attn_1.{name}", width, width, 1, 1)
    for level, multiple in zip((3, 2, 1, 0), (4, 4, 2, 1), strict=True):
        for block in range(3):
            residual(f"{prefix}.up.{level}.block.{block}", width, multiple * DECODER_WIDTH)
            width = multiple * DECODER_WIDTH
        if level:
            tensors.layer(f"{prefix}.up.{level}.upsample.conv", width, width, 3, 3)
    tensors.norm(f"{prefix}.norm_out", width)
    tensors.layer(f"{prefix}.conv_out", width, 3, 3, 3)


if __name__ == "__main__":
    write_checkpoint(sys.argv[1])
