"""The llama.cpp worker."""
