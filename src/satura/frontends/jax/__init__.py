"""JAX's primitives, in the composite ops."""
