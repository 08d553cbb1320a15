"""From a tile program to source code."""
