"""What the text dialects share: request fields and limits, pictures, and the reply's collector."""
