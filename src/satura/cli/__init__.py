"""The command line."""

from satura.cli.arguments import main

__all__ = ["main"]
