"""Schemas, grammars and tools to one llguidance grammar."""
