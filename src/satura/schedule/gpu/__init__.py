"""From a term to a GPU tile program: lower.py makes the kernels, and arrange.py every decision within them."""
