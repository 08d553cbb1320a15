"""The modelled search: a region goes in, and candidates ranked by the cost model come out. It runs nothing."""

from satura.search.modelled.evolution import ModelledSearch as Search  # its name in a released tutorial

__all__ = ["Search"]
