"""Building, loading and launching native code."""
