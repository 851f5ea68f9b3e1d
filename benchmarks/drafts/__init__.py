"""Counts the steps that speculation takes over the replies of recorded agent sessions."""
