"""Composite ops, such as matmul, convolution and norms. Each function takes graph nodes and returns the op's result
in primitives. All front ends share them, and so do the graph rewrites."""
