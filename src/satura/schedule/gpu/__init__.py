"""Tile programs on a GPU: which thread does what, where buffers live, and where threads wait."""
