"""Turns lowered kernels into a CPU program: register tiles, layouts, inner loops and prefetches."""
