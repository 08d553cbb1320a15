"""The front end for functions over `satura.Tensor`."""

from satura.frontends.tensor.tensor import Tensor, node_of

__all__ = ["Tensor", "node_of"]
