"""The `aqworker` command."""

from aqworker.cli.main import main

__all__ = ["main"]
