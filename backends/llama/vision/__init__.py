"""Pictures as rows of embeddings, through llama.cpp's mtmd and a model's `mmproj` file."""

from backends.llama.vision.eyes import ProjectorEyes, open_eyes

__all__ = ["ProjectorEyes", "open_eyes"]
