"""Thin, typed wrappers over the C API of llama.cpp. No policy lives here."""
