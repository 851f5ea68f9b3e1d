"""Replicas and remote workers, on a real Ray cluster that is cut off from every network."""
