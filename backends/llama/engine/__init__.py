"""Continuous batching: the loop that schedules, decodes and samples."""
