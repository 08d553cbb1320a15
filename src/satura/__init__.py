"""Satura: a tensor compiler that finds its kernels by search."""
