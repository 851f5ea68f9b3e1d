"""From logits to a token: samplers, log probabilities and grammars."""
