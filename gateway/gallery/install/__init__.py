"""Carrying out a plan: download, convert, record and remove."""
