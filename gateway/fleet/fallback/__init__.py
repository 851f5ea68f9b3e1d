"""The optional CPU paths of llama.cpp, and the record of those that are off after a crash."""
