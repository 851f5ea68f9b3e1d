"""Pictures as rows of embeddings, through llama.cpp's mtmd and a model's `mmproj` file."""

from backends.llama.vision.encoder import ProjectorEncoder, open_vision

__all__ = ["ProjectorEncoder", "open_vision"]
