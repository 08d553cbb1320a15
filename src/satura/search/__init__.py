"""Chooses among equal programs for `compiler.pipeline`. `graph` drives the search, `modelled` ranks a region's
candidates by the cost model, `measured` times the best of them, and `cache` keeps the results on disk."""
