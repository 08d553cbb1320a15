"""The front end for functions over `satura.Tensor`: `component/` calls one under `tracing`, and gets its graph."""

from satura.frontends.tensor.tensor import Tensor, node_of

__all__ = ["Tensor", "node_of"]
