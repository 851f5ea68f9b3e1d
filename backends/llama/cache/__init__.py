"""Prefixes that need not be computed again: in the KV pool, in RAM and on disk."""
