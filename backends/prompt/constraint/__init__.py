"""JSON schemas and GBNF grammars, checked and converted for llguidance."""
