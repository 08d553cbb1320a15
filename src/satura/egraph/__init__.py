"""egraph."""
