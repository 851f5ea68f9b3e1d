"""Prefix caching: computed prefixes are reused from the KV pool, from RAM and from disk."""
