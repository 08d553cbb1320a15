"""From primitives to regions, and from a region to an e-graph of equal programs."""
