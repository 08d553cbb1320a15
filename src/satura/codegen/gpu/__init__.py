"""From a tile program to CUDA, MSL or WGSL: one lowering, and a small dialect for each."""
