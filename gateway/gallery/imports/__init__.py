"""Installing models that are on this machine already, without a copy."""
