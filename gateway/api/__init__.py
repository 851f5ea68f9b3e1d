"""The HTTP surface: one module or folder for each dialect."""
