"""The verifier names each kind of fault, and the printer is readable."""

import pytest

from satura.errors import DTypeError, ShapeError
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import (
    Binary,
    Cast,
    Gather,
    Graph,
    Input,
    Iota,
    Reduce,
    Scan,
    Scatter,
    Select,
    Unary,
    View,
    constant,
    dims,
)
from satura.ir.graph.printing import show
from satura.ir.graph.verify import verify
from satura.ir.index import Var

X = Input(0, (4,), DType.float32, False)
N = Input(1, (4,), DType.int64, True)
D = dims((6,))[0].index
ZERO = constant(0, DType.float32)
PADDED = View(X, (6,), (D - 1,), (D - 1, 4 - D), ZERO)

FAULTS = [
    (Input(2, (4,), DType.float32, False), ShapeError, "not an input"),
    (Iota((4,), 1), ShapeError, "below the rank"),
    (Iota((-1,), 0), ShapeError, "0 or more"),
    (Unary("exp", N), DTypeError, "exp does not take int64"),
    (Unary("gelu", X), DTypeError, "no unary function 'gelu'"),
    (Binary("add", X, N), DTypeError, "one dtype"),
    (Binary("add", X, PADDED), ShapeError, "one shape"),
    (Select(X, X, X), DTypeError, "must be bool"),
    (Select(Cast(PADDED, DType.bool), X, X), ShapeError, "condition"),
    (Reduce("sub", X, (0,)), DTypeError, "no fold"),
    (Reduce("add", X, (0, 0)), ShapeError, "distinct"),
    (Scan("and", X, 0), DTypeError, "and does not take"),
    (View(X, (6,), (D,), (), None), ShapeError, "reaches 5"),
    (View(X, (6,), (3 - D,), (), None), ShapeError, "reaches -2"),
    (View(X, (6,), (D - 1,), (D - 1,), ZERO), ShapeError, "reaches 4"),
    (View(X, (6,), (D % 5 + 4,), (), None), ShapeError, "reaches 4"),
    (View(X, (6,), (D, D), (), None), ShapeError, "needs 1 indices"),
    (View(X, (6,), (Var("k", 0, 3).index,), (), None), ShapeError, "uses k"),
    (View(X, (6,), (D // 2,), (), ZERO), ShapeError, "fill exactly if"),
    (View(N, (6,), (D // 2,), (D - 1,), ZERO), DTypeError, "filled with float32"),
    (Gather(X, (X,)), DTypeError, "must be int64"),
    (Gather(X, (N, N)), ShapeError, "one index tensor"),
    (Scatter("set", X, (N,), N), DTypeError, "int64 updates"),
    (Scatter("add", X, (N,), PADDED), ShapeError, "must have shape"),
]


@pytest.mark.parametrize(("node", "error", "cause"), FAULTS)
def test_a_fault_is_named(node, error, cause):
    with pytest.raises(error, match=cause):
        verify(Graph((X, N), (node,)))


def test_inputs_must_be_in_order():
    with pytest.raises(ShapeError, match="position"):
        verify(Graph((N, X), (X,)))


def test_a_sound_graph_passes_and_prints():
    total = Reduce("add", Binary("mul", Gather(PADDED, (N,)), constant(2, DType.float32, (4,))), (0,))
    graph = Graph((X, N), (total,))
    verify(graph)
    assert show(graph).splitlines() == [
        "in0: f32[4] = input",
        "in1: i64[4] = frozen input",
        "t0: f32[6] = in0[d0 - 1] if d0 - 1 >= 0 and -d0 + 4 >= 0 else 0.0",
        "t1: f32[4] = gather t0[in1]",
        "t2: f32[4] = mul(t1, 2.0)",
        "t3: f32[] = reduce add(t2, dims=[0])",
        "return t3",
    ]
