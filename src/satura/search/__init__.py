"""Choosing among equal programs: by the model first, then by the clock."""
