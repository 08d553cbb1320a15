"""Prints the rows of a block that runs on matrix registers, for `blocks.py`. The sums of a register tile are stored,
and the rest of the block's expression reads them row by row."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

from satura.codegen.cpu.expressions import INNERMOST, Scope
from satura.codegen.writer import c_index, c_size
from satura.ir.index import Index, Var, const
from satura.ir.tiles.matrices import matrix_product
from satura.ir.tiles.nests import Buffer
from satura.ir.tiles.program import Block, MemoryRef
from satura.ir.values.nodes import Load, PartialFold, Prefix, Value

SHAPE = "matrix_shape"  # a variable of each kernel that has such a block
Hook = Callable[[Scope], None]


def emit_rows(scope: Scope, block: Block, in_tile: Hook, in_step: Hook, store: Hook) -> None:
    out, tiling = scope.out, scope.tiling
    assert tiling.rows
    axis, span, height, rows = tiling.rows, scope.spans[tiling.rows], tiling.height, out.name("rows")
    with ExitStack() as braces:
        tile = _open(scope, braces, axis, height)
        left = f"{span.length} - {c_index(tile.spans[axis].offsets[-1][1])}"
        is_whole = span.lengths and all(length % height == 0 for length in span.lengths)
        out.line(f"const int {rows} = {height if is_whole else f'{left} < {height} ? {left} : {height}'};")
        in_tile(tile)
        sums: dict[Value, str] = {fold: _sums(tile, fold, rows, in_step) for fold in block.folds}
        # The C compiler cannot tell that no store changes what all rows share.
        for memory in (x for x in block.phases.epilogue if isinstance(x, Load | Buffer) and axis not in x.axes):
            for point in tile.points():
                tile.value(memory, point)
        # Two rows at a time give the processor more independent work.
        pair = Var(out.name("pair"), 0, height // 2 - 1)
        with out.braces(f"for (int64_t {pair} = 0; {pair} < {rows} / 2; {pair}++)"):
            store(_with_sums(tile, sums, pair.index * 2, 2))
        if not span.lengths or any(length % 2 for length in span.lengths):
            with out.braces(f"if ({rows} % 2)"):
                out.line(f"const int64_t {pair} = {rows} / 2;")
                store(_with_sums(tile, sums, pair.index * 2, 1))


def _with_sums(tile: Scope, sums: Mapping[Value, str], first: Index, count: int) -> Scope:
    """The scope of some rows of a register tile."""
    axis = tile.tiling.rows
    assert axis
    scope = tile.inside(axis, tile.spans[axis].shifted(INNERMOST, first), count)
    for fold, name in sums.items():
        for point in scope.points():
            loaded = f"load_{fold.dtype.value}(&{name}[SUMS * ({c_index(first + point[0])}) + {point[1]}])"
            scope.define(fold, point, scope.out.let(fold.dtype, loaded))
    return scope


def _open(scope: Scope, braces: ExitStack, axis: Var, step: int) -> Scope:
    """Start a loop along an axis, which ends with `braces`."""
    span = scope.spans[axis]
    counter = Var(scope.out.name(f"{axis.name}_"), 0, (span.longest - 1) // step)
    braces.enter_context(
        scope.out.braces(f"for (int64_t {counter} = 0; {step} * {counter} < {span.length}; {counter}++)")
    )
    return scope.inside(axis, span.shifted(INNERMOST, counter.index * step), 1)


def _sums(scope: Scope, fold: PartialFold | Prefix, rows: str, in_step: Hook) -> str:
    """Print a fold's loops, and return the array that gets its results."""
    out, tiling, name = scope.out, scope.tiling, scope.out.name("sums")
    found = matrix_product(fold, tiling.lanes, tiling.rows)
    assert found
    assert tiling.matrix
    (along, depth), shape = tiling.matrix, f"{rows}, {scope.used or scope.width}"
    out.line(f"{fold.dtype.value}_t {name}[SUMS * SUMS] __attribute__((aligned(64)));")
    out.line(f"begin_matrices(&{SHAPE}, {name}, {shape}, {depth});")
    with ExitStack() as braces:
        for axis in tiling.fold_order(fold.band):
            scope = _open(scope, braces, axis, depth if axis is along else 1)
        in_step(scope)
        factors = f"{_matrix(scope, found.left, tiling.rows)}, {_matrix(scope, found.right, along)}"
        out.line(f"add_matrices_{'swapped_' * found.is_swapped}{found.dot}({name}, {factors}, {shape}, {depth});")
    out.line(f"end_matrices({name}, {shape});")
    return name


def _matrix(scope: Scope, memory: MemoryRef, outer: Var | None) -> str:
    """The address of a factor's first word, and the distance of its rows."""
    assert outer
    first = scope.access(memory, (0, 0, 1))
    second = scope.inside(outer, scope.spans[outer].shifted(INNERMOST, const(1)), 1).access(memory, (0, 0, 1))
    distance = second.address - first.address
    assert not distance.terms
    return f"&{first.pointer}[{first.at(0)}], {c_size(distance.offset)}"
