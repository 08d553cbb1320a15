"""Prints a CPU program as C over the vector functions in `include/`. `kernels.generate` is the way in."""
