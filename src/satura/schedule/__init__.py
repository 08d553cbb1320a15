"""From an extracted term to a tile program, and the memory plan of a whole graph."""
