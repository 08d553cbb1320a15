"""`satura.register_op`: it checks a user's block-level op in C and keeps it. `compiler.pipeline` asks `calls_in` where
the search may call such ops in place of generated code."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from numbers import Real
from typing import Any, Self

from satura.codegen.cpu.predefined import ENTRY, prototype
from satura.egraph.matching import Pattern, calls, pattern_of, reduced_letters
from satura.errors import OpError, SaturaError, ToolchainError
from satura.frontends.tensor.tensor import Tensor, node_of
from satura.frontends.tensor.tracing import tracing
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Graph, Input
from satura.ir.sizes import at_most, guarding
from satura.ir.values.nodes import Predefined
from satura.ir.values.predefined import OpSpec
from satura.partition.naming import name_axes
from satura.runtime.toolchain import require_compiler
from satura.search.measured.predefined import compile_together, fault_alone
from satura.search.measured.worker import Worker
from satura.search.problem import Problem
from satura.targets.host import host

_LONGEST_NAME = 64
_ODD = (19, 37, 23, 5, 3, 7)  # lengths that no two letters share, and that fill no vector
_MOST_CHECKED = 1 << 24  # combinations of positions in one check

_registered: dict[str, "RegisteredOp"] = {}


def register_op(
    name: str,
    signature: str,
    meaning: Callable[..., Tensor],
    source: str,
    *,
    tile: Mapping[str, int | range] | None = None,
    dtypes: Sequence[Any] | None = None,
    cycles: float | None = None,
) -> "RegisteredOp":
    """Offer a C function to every later compilation for the CPU, wherever a program computes `meaning`.

    `signature` names the axes as an einsum does, and `meaning` is a function over `satura.Tensor`. `source` defines
    `void block(...)`. `tile` limits the lengths that one call is given, `dtypes` are the operands' if not float32,
    and `cycles` estimates the time for one combination of positions. See docs/predefined-ops.md.

    The source is compiled and checked against the meaning now, and OpError says what is wrong. It replaces any op of
    the same name.
    """
    if not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise OpError(f"the name of an op is 1 to {_LONGEST_NAME} printable characters, not {name!r}")
    try:
        entry = RegisteredOp(_parse_op(name, signature, meaning, source, tile or {}, dtypes, cycles), meaning)
        entry.check([other.op for other in _registered.values() if other.op.name != name])
    except OpError as error:
        raise OpError(f"op {name!r}: {error}") from error.__cause__
    _registered[name] = entry
    return entry


def any_registered() -> bool:
    return bool(_registered)


def calls_in(body: Graph) -> tuple[Predefined, ...]:
    """The calls of registered ops that could stand in a region."""
    entries = sorted(_registered.items())
    return tuple(call for _, x in entries for call in calls(x.op, x.pattern, name_axes(body)))


class RegisteredOp:
    """What `register_op` returns. As a context manager it is unregistered at the end."""

    def __init__(self, op: OpSpec, meaning: Callable[..., Tensor]) -> None:
        self.op, self._meaning = op, meaning
        self.pattern = lru_cache(maxsize=256)(self._pattern)

    def unregister(self) -> None:
        """Programs that are already compiled keep their code."""
        if _registered.get(self.op.name) is self:
            del _registered[self.op.name]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.unregister()

    def __repr__(self) -> str:
        return f"<{self.op}>"

    def _pattern(self, reduced: tuple[int, ...]) -> Pattern | None:
        """The meaning, traced with these lengths for its reduced axes. None if that fails, or needs a guard."""
        lengths = _lengths(self.op, 0) | dict(zip(self.op.reduced, reduced, strict=True))
        try:
            with guarding() as guards:
                graph = _traced(self._meaning, self.op.tensors, lengths)
            pattern = pattern_of(graph, [letters for letters, _ in self.op.tensors])
        except OpError:
            return None
        return pattern if all(at_most(0, guard) for guard in guards) else None

    def check(self, others: list[OpSpec]) -> None:
        """Compile the source, and run it at ragged lengths and at full ones."""
        op, device = self.op, host()
        require_compiler()
        for group in dict.fromkeys([(op,), (*others, op)]):
            try:
                compile_together(group, device)
            except ToolchainError as error:
                message = str(error).rpartition("\nIf the compiler")[0] or error
                trouble = f"as {prototype(op)}" if len(group) == 1 else f"beside {', '.join(map(str, others))}"
                raise OpError(f"its source does not compile {trouble}\n{message}") from None
        with closing(Worker()) as worker:
            for case in range(3):
                lengths = _lengths(op, case)
                body = _traced(self._meaning, op.tensors, lengths)
                where = ", ".join(f"{letter} = {length}" for letter, length in lengths.items())
                roots = name_axes(body)
                found = [x for x in calls(op, self.pattern, roots) if x.site.covered[-1] is roots[0].operands[0]]
                if not found:
                    raise OpError(f"its meaning is another at {where}; it may use only the lengths that it reduces")
                if fault := fault_alone(Problem(body, device, 0, calls=(found[0],)), case == 0, worker):
                    raise OpError(f"its source {fault} when checked against its meaning at {where}")


def _parse_op(
    name: str,
    signature: str,
    meaning: Callable[..., Tensor],
    source: str,
    tile: Mapping[str, int | range],
    dtypes: Sequence[Any] | None,
    cycles: float | None,
) -> OpSpec:
    letters = _letters(signature)
    if not isinstance(source, str) or not re.search(rf"\b{ENTRY}\b", source):
        raise OpError(f"its source must be C text that defines the function `{ENTRY}`")
    if cycles is not None and not (isinstance(cycles, Real) and 0 <= cycles < math.inf):
        raise OpError(f"cycles must be a finite number, 0 or more, not {cycles!r}")
    try:
        types = [DType.float32] * len(letters[1:]) if dtypes is None else list(map(DType.of, dtypes))
    except TypeError as error:
        raise OpError(f"dtypes must be a list of NumPy dtypes: {error}") from None
    if len(types) != len(letters) - 1:
        raise OpError(f"it has {len(letters) - 1} operands, but {len(types)} dtypes")
    tensors = tuple(zip(letters, [*types, DType.float32], strict=True))
    limits = _tile_limits(tile, "".join(letters))
    op = OpSpec(name, source, tensors, "", limits, cycles if cycles is None else float(cycles))
    graph = _traced(meaning, tensors, _lengths(op, 0))
    if (result := graph.outputs[0].dtype) is not result.widened:
        raise OpError(f"its result is {result.name}; give float32, and generated code will round it")
    reduced = reduced_letters(pattern_of(graph, letters))
    for letter, lengths in op.tile_limits:
        if letter not in reduced and lengths != range(1, lengths[-1] + 1):
            raise OpError(f"the tile of {letter!r} must be a number: the axis is not reduced, so its edge is ragged")
    return replace(op, tensors=(*tensors[:-1], (letters[-1], result)), reduced=reduced)


def _letters(signature: str) -> list[str]:
    """The axis letters of each operand, and then of the result."""
    if not isinstance(signature, str) or not re.fullmatch(r"[a-zA-Z,]*->[a-zA-Z]*", signature.replace(" ", "")):
        raise OpError(f"its signature must be like 'ik,jk->ij', not {signature!r}")
    letters = re.split(",|->", signature.replace(" ", ""))
    if any(len(set(own)) < len(own) for own in letters) or not set(letters[-1]) <= set("".join(letters[:-1])):
        raise OpError(f"in {signature!r} a tensor has a letter twice, or the result has one that no operand has")
    if len(set("".join(letters))) > len(_ODD):
        raise OpError(f"its signature has more than {len(_ODD)} letters")
    return letters


def _tile_limits(tile: Mapping[str, int | range], letters: str) -> tuple[tuple[str, range], ...]:
    if not isinstance(tile, Mapping):
        raise OpError(f"tile must be like {{'i': 8}}, not {tile!r}")
    found = {}
    for letter, limit in tile.items():
        if letter not in set(letters):
            raise OpError(f"tile names {letter!r}, which is not a letter of its signature")
        lengths = range(1, limit + 1) if isinstance(limit, int) else limit
        if not (isinstance(lengths, range) and lengths and lengths.start > 0 and lengths.step > 0):
            raise OpError(f"the tile of {letter!r} must be a positive number or a rising range of them, not {limit!r}")
        found[letter] = lengths
    return tuple(sorted(found.items()))


def _lengths(op: OpSpec, case: int) -> dict[str, int]:
    """The axis lengths of one check. Case 0 has odd lengths, case 1 full tiles or long axes, and case 2 the least."""
    found = {}
    most = round(_MOST_CHECKED ** (1 / max(len(op.letters), 2)))
    for letter, odd in zip(op.letters, _ODD, strict=False):
        allowed = op.lengths(letter)
        length = (odd, min(most, allowed[-1] if allowed else 256), 2)[case]
        if allowed and (letter in op.reduced or allowed != range(1, allowed[-1] + 1)):
            length = allowed[min(len(allowed) - 1, max(0, -((allowed.start - length) // allowed.step)))]
        elif case == 1 and allowed:
            length += 1  # One call gets a full tile, and the next a single position.
        found[letter] = length
    return found


def _traced(meaning: Callable[..., Tensor], tensors: Sequence[tuple[str, DType]], lengths: Mapping[str, int]) -> Graph:
    *shapes, expected = (tuple(lengths[letter] for letter in letters) for letters, _ in tensors)
    inputs = tuple(Input(at, shape, tensors[at][1], False) for at, shape in enumerate(shapes))
    with tracing([], freeze=True) as trace:
        try:
            result = meaning(*map(Tensor, inputs))
        except (SaturaError, TypeError) as error:
            raise OpError(f"its meaning fails on shapes {', '.join(map(str, shapes))}: {error}") from error
        if not isinstance(result, Tensor) or result.shape != expected:
            raise OpError(f"on shapes {shapes} its meaning must give a Tensor of shape {expected}, not {result!r}")
        if trace.captured:
            raise OpError("its meaning closes over an array, which has to be an operand")
        return Graph(inputs, (node_of(result),))
