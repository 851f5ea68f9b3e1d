"""Ollama's formats: model names, manifests, parameters and Modelfiles."""
