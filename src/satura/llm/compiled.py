"""A compiled model as plain data, which `building` makes, `model_cache` stores and `decoder` runs."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from satura.ir.dtypes import Array
from satura.ir.graph.nodes import Shape
from satura.plan.plan import Place, Plan
from satura.runtime.memory import ALIGNMENT, aligned

Places = tuple[tuple[Place, int, int], ...]  # each with its start and its end in a model's weights


@dataclass(frozen=True)
class Phase:
    """The plan for the prompt, or that for one decode step."""

    plan: Plan
    places: Places
    explanation: str


@dataclass(frozen=True)
class Contents:
    entries: tuple[Shape, ...]  # (heads, features) of each tensor in the key-value cache
    sizes: tuple[int, int] | None  # of the prompt and of that cache, if the plans serve only those
    prompt: Phase
    step: Phase
    drivers: tuple[bytes, ...]  # builds of the CPU's launcher


@dataclass(frozen=True)
class Compiled:
    contents: Contents
    weights: Array  # bytes, packed as the kernels read them


def pooled(*memories: Mapping[Place, Array]) -> tuple[Array, list[Places]]:
    """Pack the weights of several plans into one array, with equal tensors stored once. Also gives their places."""
    starts: dict[bytes, tuple[int, Array]] = {}
    found: list[Places] = []
    size = 0
    for memory in memories:
        places = []
        for place, array in memory.items():
            data = array.reshape(-1).view(np.uint8)
            start, _ = starts.setdefault(hashlib.sha256(data.data).digest(), (size, data))
            size = max(size, start + -(-data.size // ALIGNMENT) * ALIGNMENT)
            places.append((place, start, start + data.size))
        found.append(tuple(places))
    block = aligned(size)
    for start, data in starts.values():
        block[start : start + data.size] = data
    return block, found
