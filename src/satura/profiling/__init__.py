"""`satura.profile`. `measure.py` makes the calls, and `explain/profile.py` holds and prints what they show."""
