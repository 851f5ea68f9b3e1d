"""How much memory a model needs, what fits, and which models to evict."""
