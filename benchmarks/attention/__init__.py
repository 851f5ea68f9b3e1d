"""The CPU attention kernel against ggml's: the operation alone, whole steps, and perplexity."""
