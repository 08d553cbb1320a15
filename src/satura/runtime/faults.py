"""Turns the mask of faults that kernels report into an exception, for the CPU's launcher and for GPUs alike."""

INDEX_FAULT = 1
DIVISION_FAULT = 2


def raise_faults(mask: int) -> None:
    if mask & INDEX_FAULT:
        raise IndexError("index out of range in a gather or scatter")
    if mask & DIVISION_FAULT:
        raise ZeroDivisionError("integer division by zero")
