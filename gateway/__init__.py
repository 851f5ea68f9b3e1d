"""The HTTP process. It never loads a native model library."""
