"""The sources of draft tokens for speculative decoding, and the choice of a draft's length."""
