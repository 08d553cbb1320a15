"""Values: functions of named axes, as in index notation. `partition` builds them, and all later stages read them.
Broadcasting is by name, so views live in the addresses of loads. Only loads and writes know 16-bit floats."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING

from satura.ir.dag import postorder
from satura.ir.dtypes import DType
from satura.ir.functions import COMPARISONS, PRODUCTS, REINTERPRETED
from satura.ir.graph.nodes import Constant, constant
from satura.ir.index import Index, Var, vars_in
from satura.ir.interned import Interned
from satura.ir.values.predefined import OpSpec

# Axes that no value tells apart. They share one loop, and one name in the e-graph.
Band = tuple[Var, ...]
# Constants up to this size may expand when they are precomputed. Larger ones may be weights that were quantised.
SMALL_BYTES = 4 << 10


class Value(Interned):
    """One number for each position on `axes`."""

    if TYPE_CHECKING:

        @property
        def axes(self) -> frozenset[Var]: ...
        @property
        def dtype(self) -> DType: ...
        @property
        def operands(self) -> tuple[Value, ...]: ...
        @property
        def fixed(self) -> bool:
            """Whether it is the same in every call."""

    def infer_attributes(self, dtype: DType, *operands: Value, own: Iterable[Var] = (), bound: Band = ()) -> None:
        """Derive the attributes. The axes are the operands' and `own`, less the `bound` ones that it reduces."""
        axes = frozenset(own).union(*(x.axes for x in operands)).difference(bound)
        fixed = all(x.fixed for x in operands) and not any(axis.is_symbolic for axis in (*axes, *bound))
        self.derive(dtype=dtype, operands=operands, axes=axes, fixed=fixed)

    def with_operands(self, operands: tuple[Value, ...]) -> Value:
        """The same op on other operands, which are always a value's last fields."""
        if isinstance(self, Apply):
            return Apply(self.fn, operands)
        if isinstance(self, Predefined):
            return Predefined(self.site, operands)
        kind, fields = self.__reduce__()
        rebuilt: Value = kind(*fields[: len(fields) - len(operands)], *operands)
        return rebuilt

    def __repr__(self) -> str:
        from satura.ir.values.printing import show

        return show(self)


class Load(Value):
    """An element of the region's argument `slot`, which has `size` of them.

    The address of a `padded` load may lie outside the argument, at positions that padding replaces. That gives zero.
    """

    slot: int
    address: Index
    size: int
    stored: DType
    frozen: bool
    padded: bool

    def __post_init__(self) -> None:
        self.infer_attributes(self.stored.widened, own=self.address.vars)
        self.derive(fixed=self.frozen and not self.address.symbols)

    def at(self, address: Index) -> Load:
        return Load(self.slot, address, self.size, self.stored, self.frozen, self.padded)

    @property
    def may_stray(self) -> bool:
        """Whether the address needs a bounds check."""
        return self.padded and not self.address.is_within(0, self.size - 1)


class Literal(Value):
    number: Constant

    def __post_init__(self) -> None:
        self.infer_attributes(self.number.dtype)


class Position(Value):
    """An index as a number, of an integer type that holds it."""

    index: Index
    dtype: DType

    def __post_init__(self) -> None:
        self.infer_attributes(self.dtype, own=self.index.vars)
        self.derive(fixed=not self.index.symbols)


class IndexTest(Value):
    """`index >= 0`. Bounds on it tell which tiles a mask empties."""

    index: Index

    def __post_init__(self) -> None:
        self.infer_attributes(DType.bool, own=self.index.vars)
        self.derive(fixed=not self.index.symbols)


class Apply(Value):
    """A scalar function: one of the IR's table, "select", a cast named by its type, or a check.

    `below(x, n)` is `x` if it is in `0..n-1`, and `nonzero(x)` is `x` if it is not zero. Otherwise
    they raise, and give a harmless number until the kernel ends. `exp_nonpositive` is `exp`, and so is `exp_weight`,
    except that it may give zero for a subnormal number. `exp_beside_one` is `exp` once 1 has been added to it.
    """

    fn: str
    operands: tuple[Value, ...]

    def __post_init__(self) -> None:
        if self.fn in CASTS:
            dtype = CASTS[self.fn].widened
        elif self.fn == "reinterpret":
            dtype = REINTERPRETED[self.operands[0].dtype]
        else:
            dtype = DType.bool if self.fn in COMPARISONS else self.operands[-1].dtype
        self.infer_attributes(dtype, *self.operands)


class Lookup(Value):
    """The element `offset` places after `base`."""

    base: Load
    offset: Value

    def __post_init__(self) -> None:
        self.infer_attributes(self.base.dtype, self.offset, own=self.base.axes)
        self.derive(fixed=self.base.fixed and self.offset.fixed)


class At(Value):
    """The stage `x`, read where each of its axes `over` has the matching position of `index`.

    A stage has no axis in common with its reader, and is always read from a buffer.
    """

    over: tuple[Var, ...]
    index: tuple[Index, ...]
    x: Value

    def __post_init__(self) -> None:
        self.derive(dtype=self.x.dtype, operands=(self.x,), axes=vars_in(self.index), fixed=self.x.fixed)


class _Fold(Value):
    fn: str
    band: Band
    x: Value

    def __post_init__(self) -> None:
        self.infer_attributes(self.x.dtype, self.x, bound=self.band)


class Reduction(_Fold):
    """`x` folded by `fn` over all of `band`."""


class PartialFold(_Fold):
    """A reduction over the current tile of `band` only."""


class Prefix(_Fold):
    """A scan along `band`, which is a single axis."""

    def __post_init__(self) -> None:
        self.infer_attributes(self.x.dtype, self.x, own=self.band)


class LinearPrefix(Prefix):
    """At each position, `factor` times the result at the one before, plus `x`. It starts from zero."""

    factor: Value

    def __post_init__(self) -> None:
        self.infer_attributes(self.x.dtype, self.x, self.factor, own=self.band)


class Running(Value):
    """The leader of a fold over a tuple of state: what is known of `x` from the tiles of `band` so far.

    The state's other members are `Rebased` folds, whose terms are written against it. Each kind has a law in
    `schedule/states.py`, which says how they change when it does.
    """

    band: Band
    x: Value

    def __post_init__(self) -> None:
        self.infer_attributes(self.x.dtype, self.x, bound=self.band)


class RunningMax(Running):
    """The maximum, and at least the lowest finite number. It leads sums of exponentials."""


class RunningMean(Running):
    """The mean. It leads sums of squared deviations."""


class Highest(Running):
    """The maximum. It leads the first position at which that stands."""


class Lowest(Running):
    """The same for the minimum."""


LEADERS = {kind.__name__: kind for kind in (RunningMax, RunningMean, Highest, Lowest)}


class Final(Value):
    """The maximum, minimum or sum behind `running`, over all of `band`."""

    band: Band
    running: Value

    def __post_init__(self) -> None:
        self.infer_attributes(self.running.dtype, self.running)


class Rebased(Value):
    """The fold of `x` over `band`, as if `running` had always been what it ends at. It takes one pass."""

    band: Band
    running: Value
    x: Value

    def __post_init__(self) -> None:
        self.infer_attributes(self.x.dtype, self.running, self.x, bound=self.band)

    @property
    def fn(self) -> str:
        return "min" if isinstance(self.running, Highest | Lowest) else "add"


class Share(Value):
    """A `Final` or a `Rebased` over the current tile of its band only."""

    whole: Value

    def __post_init__(self) -> None:
        self.infer_attributes(self.whole.dtype, self.whole)


class Write(Value):
    """A root of a region: `x` goes where `target` would be loaded from."""

    target: Load
    x: Value

    def __post_init__(self) -> None:
        self.infer_attributes(self.x.dtype, self.x, own=self.target.axes)


class Fill(Write):
    """A root that puts a constant in the margins of a padded result. Nothing about it is worth a search."""


class Update(Value):
    """A root that folds `x` into `Lookup(target, offset)`, position by position along `order`."""

    fn: str
    target: Load
    order: tuple[Var, ...]
    offset: Value
    x: Value

    def __post_init__(self) -> None:
        self.infer_attributes(self.x.dtype, self.offset, self.x, own=self.order)


class CallSite(Interned):
    """A match of a predefined op in a region. Its tensors are numbered: the operands, and then the result."""

    op: OpSpec
    dims: tuple[Var | None, ...]  # The region's axis for each of the op's letters. None stands for a length of 1.
    covered: tuple[Value, ...]  # The region's values that the op computes, with its result last.

    @property
    def reduced(self) -> tuple[Var, ...]:
        """The axes that the op reduces."""
        return tuple(axis for x, axis in zip(self.op.letters, self.dims, strict=True) if axis and x in self.op.reduced)

    def axes_of(self, number: int) -> list[Var | None]:
        return [self.dims[self.op.letters.index(letter)] for letter in self.op.tensors[number][0]]

    def contiguous(self, number: int) -> Var | None:
        """The innermost axis of tensor `number`, which must have a stride of 1."""
        return (None, *self.axes_of(number))[-1]

    def order(self, number: int, x: Value) -> tuple[Var, ...]:
        """The axes of `x`, outermost first, in the layout that the op needs for tensor `number`."""
        own = [axis for axis in self.axes_of(number) if axis and axis in x.axes]
        return (*sorted(x.axes.difference(own), key=repr), *own)

    def step(self, axis: Var) -> int | None:
        """The most positions of an axis that one call takes, or None if there is no limit."""
        if axis not in self.dims:
            return 1
        lengths = self.op.lengths(self.op.letters[self.dims.index(axis)])
        return lengths[-1] if lengths and axis not in self.reduced else None

    def takes(self, number: int, load: Load) -> bool:
        """Whether `load` can be passed in place as tensor `number`, by a pointer and strides."""
        last, strided = self.contiguous(number), load.address.is_affine and not load.may_stray
        return strided and load.stored is self.op.tensors[number][1] and (not last or load.address.stride(last) == 1)


class Predefined(Value):
    """What a user's C function computes. It is a block of its own, between tensors in memory."""

    site: CallSite
    operands: tuple[Value, ...]

    def __post_init__(self) -> None:
        written = self.site.covered[-1]
        self.derive(dtype=written.dtype, axes=written.axes, fixed=written.fixed)


CASTS = {dtype.value: dtype for dtype in DType}


def literal(number: float, dtype: DType) -> Literal:
    return Literal(constant(number, dtype))


def apply(fn: str, *operands: Value) -> Apply:
    return Apply(fn, operands)


def volume(axes: Iterable[Var]) -> int:
    """The number of positions on `axes`. A symbolic length counts as its hint."""
    return prod(axis.size for axis in axes)


def walk(roots: Iterable[Value]) -> list[Value]:
    """Every value that `roots` need, operands first."""
    return postorder(roots, lambda value: value.operands)


def tensors_of(values: Iterable[Value]) -> list[Load]:
    """The references to arguments that these values load or write."""
    return [x.target if isinstance(x, Write) else x for x in values if isinstance(x, Load | Write)]


def is_contraction(value: Value) -> bool:
    """Whether a fold uses some operand's elements many times over, as a matmul does."""
    if not isinstance(value, Reduction | PartialFold | Rebased):
        return False
    body = postorder([value.x], lambda x: x.operands if isinstance(x, Apply) else ())
    along = {
        x.axes for x in body if not isinstance(x, Apply | IndexTest | Position) and not x.axes.isdisjoint(value.band)
    }
    is_product = isinstance(value.x, Apply) and value.x.fn in PRODUCTS
    return len(along) > 1 and (is_product or frozenset[Var]().union(*along) not in along)


@lru_cache(maxsize=1 << 12)
def expands_weights(value: Value) -> bool:
    """Whether storing it would take much more memory than the weights that it reads, as dequantised ones would."""
    loads = [x for x in walk([value]) if isinstance(x, Load)]
    read = sum(volume(x.axes) * x.stored.itemsize for x in loads)
    return value not in loads and read > SMALL_BYTES and volume(value.axes) * value.dtype.itemsize > 1.5 * read


def band_name(band: Band) -> str:
    return ",".join(axis.name for axis in band)
