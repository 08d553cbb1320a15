"""ATen's ops that sort, count and group, compiled whole, against eager."""

from functools import partial

import pytest
import torch

pytestmark = pytest.mark.slow


def check(function, *inputs, tolerance=None, **settings):
    torch._dynamo.reset()
    fast = torch.compile(function, backend="satura", fullgraph=True, options={"strict": True, "budget": 0}, **settings)
    torch.testing.assert_close(fast(*inputs), function(*inputs), rtol=tolerance, atol=tolerance, equal_nan=True)
    return fast


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_long_lines():
    x = normal(3, 3000).round(decimals=2)
    x[1, ::9] = torch.nan
    check(lambda x: (x.sort(stable=True), x.median(1), x.nanmedian(1), x.kthvalue(5).values, x[0].topk(2000).values), x)
    check(lambda x: (x.quantile(0.3, 1), torch.isin(x, x[0]), x[::2].mode(1).values), x)


def test_one_plan_sorts_any_length():
    def function(x):
        return x.sort(descending=True, stable=True), x.topk(3).values, x.median(1), torch.searchsorted(x.sort()[0], x)

    fast = check(function, normal(3, 900), dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (normal(2, 5), normal(7, 4000)):
            torch.testing.assert_close(fast(x), function(x))


def test_histograms():
    def function(x):
        numbers = x[1::7]
        on_edges = (x * 10).round().div(10).histc(30, -1.5, 1.5)
        return x.histc(97, -2, 3), numbers.histc(10), (numbers * 0).histc(5), on_edges

    x = normal(20_000)
    x[::7] = torch.nan
    fast = check(function, x)
    with pytest.raises(IndexError):
        fast(x.roll(1))


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_bincount_of_a_known_size():
    def function(x, weights):
        counts = torch.bincount(x, minlength=8), torch.bincount(x, weights, minlength=8)
        for each in counts:
            torch._check(each.size(0) == 8)
        return counts[0] * 2, counts[1] + 1

    check(function, torch.arange(100) ** 2 % 8, normal(100))


@pytest.mark.parametrize(
    "shapes", [((32, 16), (4, 16, 24)), ((4, 8, 16), (16, 32)), ((8, 32), (32, 16)), ((4, 8, 16), (4, 16, 24))]
)
def test_grouped_products(shapes):
    x, y = (normal(*shape).bfloat16() for shape in shapes)
    ends = None if x.ndim == y.ndim == 3 else torch.tensor([8, 8, 24, 32], dtype=torch.int32)
    check(lambda x, y: torch._grouped_mm(x, y, ends), x, y, tolerance=2e-2)


def test_a_mixture_of_experts_runs_and_trains():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model("mixtral", vocab_size=9, num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    layer, x = transformers.AutoModel.from_config(config).layers[0].mlp, normal(1, 21, 32).requires_grad_()
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    fast = check(layer, x, tolerance=1e-4)
    found, wanted = (torch.autograd.grad(f(x).square().sum(), [x, *layer.parameters()]) for f in (fast, layer))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_embeddings(mode):
    def function(table, rows, offsets):
        bag = partial(torch.nn.functional.embedding_bag, weight=table, mode=mode)
        flat = rows.flatten()
        ragged = bag(flat, offsets=offsets), bag(flat, offsets=offsets, include_last_offset=True, padding_idx=2)
        return bag(rows), bag(rows, padding_idx=2), *ragged

    rows = torch.randint(9, (5, 4), generator=torch.Generator().manual_seed(0))
    rows[3] = 2
    check(function, normal(9, 19), rows, torch.tensor([0, 0, 3, 12, 16, 16, 20]))
