"""Rewrites of a graph that cross the borders of regions. Each rule takes a `MatchContext` and yields `Proposal`s,
which `search.graph` tries. Only the passes in `precision` are applied without being priced."""
