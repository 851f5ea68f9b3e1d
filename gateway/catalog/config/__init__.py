"""A model's YAML keys, read into typed values and a spec for its worker."""
