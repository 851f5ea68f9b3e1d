"""How many streams, and how many tokens a second, one gateway can carry."""
