"""Runs a compiled model for `satura generate`: the prompt's tokens go in at once, and new ones come out singly."""

import mmap
from collections.abc import Callable, Iterator, Sequence
from math import prod

import numpy as np

from satura.ir.dtypes import Array
from satura.llm.compiled import Compiled, Phase
from satura.llm.text import Language
from satura.runtime.binding import AnyExecutable
from satura.runtime.cpu.executable import CpuExecutable
from satura.runtime.gpu.executable import GpuExecutable
from satura.targets.host import host


class Decoder:
    """It holds one sequence at a time."""

    def __init__(self, model: Compiled, language: Language) -> None:
        self.model, self.language = model, language
        self._prompt, self._step = (_runnable(model, x) for x in (model.contents.prompt, model.contents.step))
        self._token, self._position = np.zeros(1, np.int64), np.zeros((), np.int64)
        self._cache: list[Array] = []
        self._addresses: list[int] = []
        self._length = self._capacity = 0

    def start(self, prompt: Sequence[int], capacity: int) -> Array:
        """Begin a sequence that may grow to `capacity` tokens. Gives the logits of the token after the prompt."""
        length, self._capacity = self.model.contents.sizes or (len(prompt), capacity)
        if not 0 < len(prompt) <= min(length, self._capacity):
            raise IndexError(f"a prompt has from 1 to {min(length, self._capacity)} tokens, not {len(prompt)}")
        tokens = np.zeros(length, np.int64)
        tokens[: len(prompt)], self._position[()], self._length = prompt, len(prompt) - 1, len(prompt)
        logits, *entries = self._run(self._prompt, [tokens.ctypes.data, self._position.ctypes.data])
        self._cache = [_zeros((heads, self._capacity, features)) for heads, features in self.model.contents.entries]
        for held, new in zip(self._cache, entries, strict=True):
            held[:, : len(prompt)] = new[:, : len(prompt)]
        self._addresses = [x.ctypes.data for x in (self._token, self._position, *self._cache)]
        return logits

    def advance(self, token: int) -> Array:
        """Add a token to the sequence. Gives the logits of the one after it."""
        if self._length == self._capacity:
            raise IndexError(f"the sequence has reached its capacity of {self._capacity} tokens")
        self._token[0], self._position[()] = token, self._length
        self._length += 1
        (logits,) = self._run(self._step, self._addresses)
        if isinstance(self._step, GpuExecutable):  # With no address, the cache stays on the device.
            self._addresses[2:] = [0] * len(self._cache)
        return logits

    def _run(self, runnable: AnyExecutable, addresses: Sequence[int]) -> list[Array]:
        """The sizes are the two symbols of `Graphs.step`. A GPU's plans have none, and ignore them."""
        return runnable.run(addresses, (self._length, self._capacity - self._length))

    def generate(self, prompt: Sequence[int], count: int, choose: Callable[[Array], int]) -> Iterator[int]:
        """Up to `count` tokens. It stops early after an end token, or when the context is full."""
        capacity = positions(len(prompt), count, self.language.context)
        yield (token := choose(self.start(prompt, capacity)))
        for _ in range(capacity - len(prompt)):
            if token in self.language.ends:
                return
            yield (token := choose(self.advance(token)))


def positions(prompt: int, count: int, context: int) -> int:
    """How many tokens the model reads while it generates `count`. It never reads the last."""
    return min(prompt + count - 1, context)


def _runnable(model: Compiled, phase: Phase) -> AnyExecutable:
    memory = {place: model.weights[start:end] for place, start, end in phase.places}
    if phase.plan.target == "cpu":
        return CpuExecutable(phase.plan, memory, host().cores, model.contents.drivers)
    return GpuExecutable(phase.plan, memory)


def _zeros(shape: tuple[int, ...]) -> Array:
    """Fresh pages, which take no memory until the sequence grows into them."""
    return np.frombuffer(mmap.mmap(-1, 4 * prod(shape), mmap.MAP_PRIVATE), np.float32).reshape(shape)
