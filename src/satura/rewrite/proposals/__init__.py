"""Rewrites that change a graph's indices or its regions, which the e-graph of one region cannot."""
