"""Races llamayard against llama-server and Ollama on the same weights and threads."""
