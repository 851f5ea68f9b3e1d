"""The programs that `doctor` runs in a child, since a wrong build dies as it computes."""
