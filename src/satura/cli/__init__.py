"""The `satura` command. `arguments` parses a command line, and calls a function of `commands`."""

from satura.cli.arguments import main

__all__ = ["main"]
