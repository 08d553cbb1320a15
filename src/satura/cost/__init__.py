"""Predicts the time of tile programs without running them, for the scheduler and the search. It decides nothing."""
