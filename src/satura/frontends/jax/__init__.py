"""The JAX front end: a jaxpr in, graphs and the equations left to JAX out. `satura.jax` calls `partition.py`."""
