"""Runs a model's plans: a prompt goes in by chunks, and then tokens go in singly, for one sequence or for several."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from satura.ir.dtypes import Array
from satura.llm.compiled import BLOCK, CHUNK, Phase, Task
from satura.llm.formats import FLOATS
from satura.llm.loading import Model
from satura.llm.memory import Line, Memory
from satura.plan.plan import Place
from satura.runtime.binding import AnyExecutable
from satura.runtime.cpu import executable
from satura.runtime.gpu.executable import GpuExecutable
from satura.runtime.memory import aligned_copy
from satura.targets.host import host

_LEAST_CAPACITY = 256


class Decoder:
    """It holds some sequences, each in a row, and keeps what it can of a row when that is given a new prompt."""

    def __init__(self, model: Model) -> None:
        self.model, self._rescaling = model, model.language.rescaling
        self._bound: dict[tuple[str, tuple[int, int] | None], tuple[Phase, AnyExecutable]] = {}
        self._sizes: tuple[int, int] | None = None
        self._memory: Memory | None = None
        self._tokens, self._where = np.zeros(0, np.int64), np.zeros((0, 4), np.int64)
        self._addresses: list[int] = []
        # A GPU's steps leave the cache on the device, with the plan that ran last. This much has been copied back.
        self._resident: AnyExecutable | None = None
        self._on_host = 0

    def prepare(self, prompt: int, capacity: int, rows: int = 1) -> None:
        """Get the plans and the room for prompts of up to this length, and for sequences of up to `capacity`."""
        sizes, old = self.model.sizes(prompt, capacity), self._memory
        is_same, self._sizes = sizes == self._sizes, sizes
        kept = self.phase("step").kept
        if not any(x.is_state for x in kept):
            self.phase("prompt")
        if rows > 1:
            self.phase("batch")
        self.model.forget_trace()
        if old and is_same and len(old.lines) == rows and old.blocks * BLOCK >= capacity:
            return
        room = min(max(1 << (capacity - 1).bit_length(), _LEAST_CAPACITY), self.model.language.context)
        memory = Memory(kept, FLOATS[self.model.cache].itemsize, rows, sizes[1] if sizes else room, slides=not sizes)
        if old and not sizes and len(old.lines[0].tokens) <= room:
            memory.take(0, old, 0)
        self._tokens, self._where = np.zeros(max(CHUNK, rows, *sizes or ()), np.int64), np.zeros((rows, 4), np.int64)
        self._memory, self._addresses = memory, [self._tokens.ctypes.data, self._where.ctypes.data]

    def phase(self, name: str) -> Phase:
        return self._runnable(name)[0]

    @property
    def memory(self) -> Memory:
        assert self._memory, "prepare comes first"
        return self._memory

    def start(self, prompt: Sequence[int], row: int = 0) -> tuple[Array, int]:
        """The logits of the token after the prompt, and how many of its tokens did not have to be read again."""
        memory, stage = self.memory, self._stage(len(prompt))
        if not 0 < len(prompt) <= memory.blocks * BLOCK:
            raise IndexError(f"a prompt has from 1 to {memory.blocks * BLOCK} tokens, not {len(prompt)}")
        known = prompt[: len(prompt) - 1]
        if self._sizes:
            known = known[: 0 if memory.is_recurrent else self._on_host]
        rows = [at for at in (row, *range(len(memory.lines))) if memory.lines[at].stage == stage]
        kept, source = max(((memory.reusable(at, known), at) for at in rows), key=lambda x: x[0], default=(0, row))
        if source != row:
            memory.take(row, memory, source)
        chunk = 1 if memory.is_recurrent else self._sizes[0] if self._sizes else CHUNK
        if self._sizes:  # Its chunk is padded, and the padding needs positions too.
            kept = min(kept, self._sizes[1] - chunk)
        memory.rewind(row, kept)
        memory.lines[row].stage, self._resident, self._on_host = stage, None, kept
        # Chunks of equal length, since a short last one would read all weights for little work.
        count = -(-(len(prompt) - kept) // chunk)
        for n in range(count):
            if n == count - 1:
                memory.mark(row)
            first, end = (kept + (len(prompt) - kept) * at // count for at in (n, n + 1))
            logits = self._read(row, prompt[first:end], len(prompt))
        return logits, kept

    def advance(self, token: int, row: int = 0) -> Array:
        """Add a token to a sequence. Gives the logits of the one after it."""
        line = self.memory.lines[row]
        if self._must_reread(line):
            self.prepare(len(line.tokens) + 1, self.memory.blocks * BLOCK, len(self.memory.lines))
            return self.start([*line.tokens, token], row)[0]
        return self._read(row, [token], len(line.tokens) + 1)

    def advance_all(self, tokens: Sequence[int]) -> Sequence[Array]:
        """As `advance`, for each of the first rows, in one pass over the weights."""
        memory, count = self.memory, len(tokens)
        lines = memory.lines[:count]
        if count == 1 or any(map(self._must_reread, lines)):
            return [self.advance(token, row) for row, token in enumerate(tokens)]
        memory.lines[:count] = [Line() for _ in lines]
        for row, line in enumerate(lines):
            self._place(row, line, 1, len(line.tokens) + 1, row)
        self._tokens[:count] = tokens
        sizes = self._symbols(count, lines, 1)
        (logits,) = self._runnable("batch")[1].run([*self._addresses, *memory.addresses[0]], sizes)
        for line, token in zip(lines, tokens, strict=True):
            line.tokens.append(token)
        memory.lines[:count] = lines
        return list(logits)

    def _read(self, row: int, tokens: Sequence[int], extent: int) -> Array:
        memory, count = self.memory, len(tokens)
        # While a plan runs, the row counts as empty. So an interrupt or a fault leaves nothing that is half written.
        line, memory.lines[row] = memory.lines[row], Line()
        self._place(row, line, count, extent, 0)
        self._tokens[:count] = tokens
        runnable, addresses = self._runnable("prompt" if count > 1 else "step")[1], memory.addresses[row]
        if self._sizes and count == 1 and self._resident is runnable:
            addresses = [0] * len(addresses)
        else:
            self._resident, self._on_host = runnable, len(line.tokens) + count
        (logits,) = runnable.run([*self._addresses, *addresses], self._symbols(count, [line], count))
        line.tokens += tokens
        memory.lines[row] = line
        return logits

    def _place(self, row: int, line: Line, new: int, extent: int, at: int) -> None:
        """Make room for new tokens, and tell the plan where they go."""
        if len(line.tokens) + new > min(self.memory.blocks * BLOCK, self.model.language.context):
            raise IndexError(f"the sequence has reached its capacity of {len(line.tokens)} tokens")
        self.memory.slide(row, line, new)
        self._where[at] = len(line.tokens), line.dropped, extent, new - 1
        line.stage = line.stage if line.stage == self._stage(extent) else None

    def _symbols(self, rows: int, lines: Sequence[Line], new: int) -> tuple[int, ...]:
        """In the order of their numbers. A GPU's plans have none, and ignore them."""
        read = -(-(max(len(x.tokens) for x in lines) + new) // BLOCK)
        near = min(-(-(max(len(x.tokens) - x.dropped for x in lines) + new) // BLOCK), self.memory.near_blocks)
        return rows, read, self.memory.blocks - read, near, self.memory.near_blocks - near

    def _stage(self, length: int) -> int:
        return self._rescaling.stage(length) if self._rescaling else 0

    def _must_reread(self, line: Line) -> bool:
        return bool(self._rescaling and self._rescaling.rereads and len(line.tokens) == self._rescaling.length)

    def _runnable(self, name: str) -> tuple[Phase, AnyExecutable]:
        sizes = (1, self._sizes[1]) if self._sizes and name == "step" else self._sizes
        if (name, sizes) not in self._bound:
            phase = self.model.phase(task := Task(name, self.model.cache, sizes))
            self._bound[name, sizes] = phase, bound(phase, self.model.weights(task).data)
        return self._bound[name, sizes]


def bound(phase: Phase, weights: Array) -> AnyExecutable:
    given = {at: weights[start:end] for at, (start, end) in phase.weights.items()}
    given |= {at: aligned_copy(np.frombuffer(data, np.uint8)) for at, data in phase.constants.items()}
    plan = replace(phase.plan, inputs=tuple(at for at in phase.plan.inputs if at not in given))
    if plan.target == "cpu":
        return executable.bind(plan, given, host().cores, phase.drivers)
    return GpuExecutable(plan, {Place("input", at): x for at, x in given.items()})
