"""Runs CUDA and Metal kernels on the CPU with every memory access checked, for the targets that end in `:emulated`."""

from satura.runtime.emulator.queue import EmulatedQueue, build

__all__ = ["EmulatedQueue", "build"]
