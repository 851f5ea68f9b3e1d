"""Builds and installs llamayard. These scripts run before anything is installed: standard library only."""

import sys

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("llamayard needs Python 3.11 or newer. Name one: make install PYTHON=python3.12")
