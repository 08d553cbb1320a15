"""The rewriter, the constant analysis, and the verifiers of values and of tile programs."""

from dataclasses import replace

import pytest

from satura.errors import ScheduleError
from satura.ir.dag import rewrite
from satura.ir.dtypes import DType
from satura.ir.graph.constants import constant_nodes
from satura.ir.graph.nodes import Binary, Input, Unary, walk
from satura.ir.index import Var
from satura.ir.tiles import verify as tiles
from satura.ir.tiles.nests import Buffer, Level
from satura.ir.tiles.program import Block, Kernel
from satura.ir.values import verify as values
from satura.ir.values.nodes import Load, Write

X, W = Input(0, (4,), DType.float32, False), Input(1, (4,), DType.float32, True)
ROW, COLUMN = Var("i", 0, 3), Var("j", 0, 3)


def load(slot, axis):
    return Load(slot, axis.index, 4, DType.float32, False, False)


def test_a_shared_node_is_rewritten_once_and_after_its_operands():
    shared, seen = Unary("exp", X), []

    def rule(old, new):
        seen.append(old)
        return W if old is X else new

    assert rewrite([Binary("add", shared, shared)], rule) == [Binary("add", Unary("exp", W), Unary("exp", W))]
    assert seen == [X, shared, Binary("add", shared, shared)]


def test_replacements_are_made_all_at_once():
    assert rewrite([Binary("sub", X, W)], done={X: W, W: X}) == [Binary("sub", W, X)]


def test_a_deep_graph_needs_no_recursion():
    old, new = X, W
    for _ in range(5000):
        old, new = Unary("neg", old), Unary("neg", new)
    assert rewrite([old], done={X: W}) == [new]


def test_what_comes_from_weights_alone_is_constant():
    folded = Unary("exp", W)
    order = walk([Binary("add", X, Unary("neg", folded))])
    assert constant_nodes(order) == {W, folded, Unary("neg", folded)}
    assert constant_nodes(order, varying=[folded]) == {W}


def test_an_axis_that_nothing_binds_is_refused():
    values.verify([Write(load(1, ROW), load(0, ROW))])
    with pytest.raises(ScheduleError, match=r"nothing binds the axes \[j\]"):
        values.verify([Write(load(1, ROW), load(0, COLUMN))])


def test_a_buffer_must_be_filled_first_and_stay_in_its_loops():
    def copy_through(buffer):
        return Kernel((Block((), buffer, (ROW,), load(0, ROW)), Block((), load(1, ROW), (ROW,), buffer)), False)

    kernel = copy_through(Buffer((), load(0, ROW), ""))
    tiles.verify([kernel])
    with pytest.raises(ScheduleError, match="read before it is filled"):
        tiles.verify([replace(kernel, body=kernel.body[::-1])])
    with pytest.raises(ScheduleError, match="outside the loops"):
        tiles.verify([copy_through(Buffer((Level((ROW,), (2,), False, False),), load(0, ROW), ""))])
