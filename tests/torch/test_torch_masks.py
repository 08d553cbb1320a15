"""PyTorch's ops whose sizes data decides. One compilation must serve every mask."""

import pytest
import torch
from interpreting import interpreting  # noqa: F401

import satura

WEIGHT = torch.randn(4, 3)


def assigned(x):
    y, mask = x * 2, x > 0.5
    y[mask] = x[mask].exp()
    return y


PROGRAMS = {
    "nonzero": lambda x: (x > 0.5).nonzero(),
    "where": lambda x: torch.where(x > 0.5),
    "elements": lambda x: x[x > 0.5] * 2,
    "rows": lambda x: (x[x[:, 0] > 0.5] @ WEIGHT).softmax(-1),
    "columns": lambda x: x[:, x[0] > 0.5].sum(1),
    "transposed": lambda x: x[x[:, 0] > 0.5].T.contiguous() + 1,
    "a view": lambda x: (kept := x[x[:, 0] > 0.5] + 1, kept[:, 1:]),
    "two masks": lambda x: torch.cat([x[x > 0.5], x[x < -0.5]]),
    "mean": lambda x: x[x > 0.5].mean(),
    "masked_select": lambda x: x.masked_select(x[0] > 0.5),
    "count": lambda x: x / x[x > 0.5].shape[0],
    "size": lambda x: (x + 1, x[x > 0.5].shape[0]),
    "unique": lambda x: x.round().unique(return_inverse=True, return_counts=True),
    "assigned": assigned,
}


def samples():
    torch.manual_seed(0)
    single = torch.zeros(6, 4).index_put((torch.tensor(0), torch.tensor(0)), torch.tensor(1.0))
    return [torch.randn(6, 4), torch.randn(6, 4) - 9, torch.randn(6, 4) + 9, single, torch.randn(6, 4)]


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def assert_serves(fast, function, inputs):
    for x in inputs:
        torch.testing.assert_close(fast(x), function(x), equal_nan=True)


@pytest.mark.parametrize(("name", "dynamic"), [*((name, False) for name in PROGRAMS), ("rows", True)])
def test_one_lowering_serves_every_mask(name, dynamic, interpreting):  # noqa: F811
    fast = torch.compile(PROGRAMS[name], backend="satura", fullgraph=True, dynamic=dynamic, options={"strict": True})
    assert_serves(fast, PROGRAMS[name], samples()[:1])
    count = len(interpreting)
    assert_serves(fast, PROGRAMS[name], samples())
    assert len(interpreting) == count > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_compiled_code_serves_every_mask_at_any_size(name):
    options = {"strict": True, "budget": 0}
    fast = torch.compile(PROGRAMS[name], backend="satura", fullgraph=True, dynamic=True, options=options)
    assert_serves(fast, PROGRAMS[name], [*samples(), torch.randn(300, 4)])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rows", "a view", "nonzero"])
def test_a_saved_module_serves_every_mask(name, tmp_path):
    rows = {"x": {0: torch.export.Dim("rows")}}
    exported = torch.export.export(Program(PROGRAMS[name]), (samples()[0],), dynamic_shapes=rows)
    (fast := satura.compile(exported, budget=0, strict=True)).save(tmp_path / "plan")
    assert_serves(satura.load(tmp_path / "plan"), PROGRAMS[name], [*samples(), torch.randn(50, 4)])
    assert "segment 2 of" in fast.explain()
    assert "nonzero" in str(satura.profile(fast, samples()[0], seconds=0)) or name != "nonzero"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Satura cannot compile aten.index_put")  # if the mask keeps nothing
def test_gradients_pass_through_a_mask():
    def loss(x):
        return x[x[:, 0] > 0.5].square().sum()

    fast = torch.compile(loss, backend="satura", fullgraph=True, options={"budget": 0})
    for x in samples():
        torch.testing.assert_close(*(torch.autograd.grad(f(x.requires_grad_()), x) for f in (fast, loss)))


@pytest.mark.parametrize("accumulate", [False, True])
def test_values_of_a_known_count_go_where_a_mask_says(accumulate, interpreting):  # noqa: F811
    def function(x, mask, values):
        return torch.ops.aten.index_put(x, [None, mask], values, accumulate)

    fast = torch.compile(function, backend="satura", options={"strict": True})
    x, mask, values = torch.randn(2, 3, 4, 5), torch.arange(12).reshape(3, 4) % 3 == 1, torch.randn(4, 5)
    torch.testing.assert_close(fast(x, mask, values), function(x, mask, values))
    with pytest.raises(IndexError):
        fast(x, ~mask, values)


def test_an_assertion_on_a_size_is_checked_before_it_is_relied_on(interpreting):  # noqa: F811
    def function(x):
        kept = x[x > 0.5]
        torch._check(kept.shape[0] >= 1)
        torch._check(kept.shape[0] <= 20)
        return kept + x.flatten()[:20].narrow(0, 0, kept.shape[0])

    fast = torch.compile(function, backend="satura", fullgraph=True, options={"strict": True})
    assert_serves(fast, function, samples()[::3])
    for x in samples()[1:3]:
        with pytest.raises(satura.errors.ShapeError, match="data gives"):
            fast(x)


def test_pytorch_runs_the_masks_if_an_op_that_it_must_run_lies_between_them(interpreting):  # noqa: F811
    def function(x):
        return torch.special.bessel_j0(x[x > 0.5]) * 2

    with pytest.warns(UserWarning, match="PyTorch runs"):
        assert_serves(torch.compile(function, backend="satura", fullgraph=True), function, samples())
