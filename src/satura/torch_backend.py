"""The name under which installed metadata and users' code know the `torch.compile` back end."""

from satura.torch.backend import backend

__all__ = ["backend"]
