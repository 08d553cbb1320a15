"""Building, loading and launching on GPUs, and on their emulators."""
