"""Turns safetensors checkpoints and 2023 GGML files into the files that workers load."""
