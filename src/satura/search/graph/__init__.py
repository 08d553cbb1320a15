"""The search over a full graph, which `compiler.pipeline` drives: which proposals to keep, a program for each region,
which of those may be lossy, and whether to launch a megakernel."""
