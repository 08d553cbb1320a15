"""The second IR: a region in index notation. `partition` builds it from a graph, and `egraph` rewrites it."""
