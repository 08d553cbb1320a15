"""The name under which installed metadata and users' code know the `torch.compile` back end."""

from satura.torch.backend import backend
from satura.torch.recurrent import trace_recurrent_layers

__all__ = ["backend"]

trace_recurrent_layers(backend)
