"""Cuts a graph into regions (`cuts`, `regions`), and translates each into values (`naming`, `unify`)."""
