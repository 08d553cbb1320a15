"""Turns the status that each call to the CUDA driver gives into an error."""

from typing import Any

from satura.errors import DeviceError


def checked(answer: tuple[Any, ...]) -> Any:
    """Raise if a call to the driver failed, and otherwise give its last result."""
    if answer[0]:
        raise DeviceError(f"CUDA failed with {answer[0].name}")
    return answer[-1]
