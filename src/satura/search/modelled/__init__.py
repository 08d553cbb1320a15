"""The search that the cost model guides."""

from satura.search.modelled.evolution import ModelledSearch as Search  # its name in a released tutorial

__all__ = ["Search"]
