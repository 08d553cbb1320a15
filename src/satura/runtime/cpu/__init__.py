"""Runs plans on the CPU: executable.py binds a plan, and launch.py hands its kernels to the driver, which is in C."""
