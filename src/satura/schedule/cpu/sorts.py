"""Turns the sorts and selections of a term into calls of `codegen/cpu/include/sort.h`, for `search/backends.py`.
Their loops stay as the search chose them. From here on they are scheduled, priced and printed as predefined ops."""

from math import log2

from satura.ir.functions import ORDERINGS
from satura.ir.tiles.nests import Buffer, Nest
from satura.ir.tiles.terms import Compute, Loop, Term, Tile
from satura.ir.values.nodes import CallSite, Predefined, Prefix
from satura.ir.values.predefined import OpSpec

_FUNCTIONS = {"sort": "sort", "select": "select_rank"}
_SOURCE = """#ifndef SORTS_{key}
#define SORTS_{key}
#define KEY {key}
#include "sort.h"
#endif
static void block(const {key}_t *in0, {key}_t *out, int64_t n) {{ {function}_{key}(({key}_t *)in0, out, n); }}"""
_SELECT_CYCLES = 7  # for each key
_MERGE_CYCLES = 0.3  # for each byte of the keys, and each doubling of the sorted runs


def with_sort_calls(term: Term) -> Term:
    """Each sort reads a buffer of its own, which its operand is computed into and which the call may overwrite."""
    stores = dict(term.stores)

    def called(tile: Tile, nest: Nest, scan: Prefix) -> Tile:
        if isinstance(tile, Loop):
            return Loop(tile.level, called(tile.body, (*nest, tile.level), scan))
        assert isinstance(tile, Compute)
        assert isinstance(tile.expression, Prefix)
        lines = Buffer(nest, scan, "lines")
        stores[lines] = Compute(tile.expression.x)
        return Compute(Predefined(CallSite(_op(scan), scan.band, (scan,)), (lines,)))

    for buffer, tile in term.stores.items():
        if isinstance(buffer.value, Prefix) and buffer.value.fn in ORDERINGS:
            stores[buffer] = called(tile, buffer.nest, buffer.value)
    return Term(term.roots, stores, term.rules)


def _op(scan: Prefix) -> OpSpec:
    source = _SOURCE.format(key=scan.dtype.value, function=_FUNCTIONS[scan.fn])
    cycles = _MERGE_CYCLES * scan.dtype.itemsize * log2(scan.band[0].size) if scan.fn == "sort" else _SELECT_CYCLES
    return OpSpec(scan.fn, source, (("n", scan.dtype),) * 2, "n", (), cycles)
