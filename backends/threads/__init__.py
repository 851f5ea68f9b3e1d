"""Fits the number of compute threads to the cores that are free."""
