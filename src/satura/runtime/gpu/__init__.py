"""What all GPU back ends share: devices.py finds the back end of a target, and executable.py runs a plan on it."""
