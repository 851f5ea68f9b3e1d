"""The built-in gallery and example configs, as package data."""
