"""Guesses at the next tokens, which one step then checks together."""
