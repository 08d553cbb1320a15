"""The twelve primitives, their index arithmetic and their meaning."""
