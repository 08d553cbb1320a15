"""Prints tile programs as source code, for `search/backends.py`. It decides nothing."""
