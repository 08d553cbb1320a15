"""Prints a GPU tile program as CUDA, MSL or WGSL. One printer serves all three, with a small dialect for each."""
