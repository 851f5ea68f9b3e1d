"""Weights files that are little more than a header, for code that reads no further."""

import struct

import numpy as np
from gguf import GGUFWriter

WHISPER = b"lmgg" + struct.pack("<11i", 51865, 1500, 384, 6, 4, 448, 384, 6, 4, 80, 1)
GGML = b"lmgg" + struct.pack("<11i", 50400, 2048, 4096, 16, 28, 64, 2, 0, 0, 0, 0)
GGJT_3 = b"tjgg" + struct.pack("<8i", 3, 32000, 4096, 256, 32, 32, 128, 2)


def write_header(path, architecture, keys=None, tensors=("token_embd.weight",)):
    """A GGUF file with `keys`, in which a leading dot stands for the architecture's name."""
    writer = GGUFWriter(path, architecture)
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
    }
    for key, value in (keys or {}).items():
        adders[type(value)](architecture + key if key.startswith(".") else key, value)
    for name in tensors:
        writer.add_tensor(name, np.zeros((4, 8), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
