"""Results and frozen weights stay ordinary tensors."""

import copy
import io
import pickle
import resource

import numpy as np
import pytest
import torch
from torch import nn

import satura
from satura.errors import UnsupportedError

pytestmark = pytest.mark.usefixtures("no_grad")


def compiled(fn, dynamic=False, **options):
    return torch.compile(fn, backend="satura", dynamic=dynamic, options={"budget": 0, "strict": True} | options)


class Double(nn.Module):
    def forward(self, x):
        return x * 2


def doubling(way, x, folder):
    if way in ("static", "dynamic"):
        return compiled(Double(), way == "dynamic")
    fast = satura.compile(Double() if way == "module" else lambda x: x * 2, x, budget=0)
    if way != "loaded":
        return fast
    fast.save(folder / "plan")
    return satura.load(folder / "plan")


WAYS = ["static", "dynamic", "module", "function", "loaded"]


def saved_and_loaded(y):
    torch.save(y, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


USES = [
    lambda y: y.resize_(50, 3)[:4],
    lambda y: torch.ones(99, out=y.resize_(0)),
    lambda y: y.untyped_storage().resize_(0).nbytes(),
    lambda y: y.set_(torch.ones(7)),
    lambda y: y.share_memory_(),
    lambda y: y.numpy(),
    lambda y: y.t_().add_(1)[1:],
    lambda y: (y._base, y._version, y.is_inference(), y.untyped_storage().nbytes()),
    lambda y: y.untyped_storage(),
    np.from_dlpack,
    lambda y: y.requires_grad_().is_leaf,
    lambda y: pickle.loads(pickle.dumps(y)),
    saved_and_loaded,
    copy.deepcopy,
]


@pytest.mark.parametrize("way", WAYS)
def test_what_is_done_to_a_result_is_as_in_eager_and_outlasts_later_calls(way, tmp_path):
    inputs = torch.randn(2 * len(USES), 4, 3).unbind()
    fast = doubling(way, inputs[0], tmp_path)

    def used(fn):
        kept = [use(fn(x.clone())) for use, x in zip(USES * 2, inputs, strict=True)]
        kept = [x.tolist() if isinstance(x, torch.UntypedStorage) else x for x in kept]
        return [x for part in kept for x in (part if isinstance(part, tuple) else [part])]

    torch.testing.assert_close(used(fast), used(Double()))
    with torch.inference_mode():
        assert fast(inputs[0]).is_inference()
    assert not fast(inputs[0]).is_inference()


@pytest.mark.parametrize("way", ["dynamic", "loaded"])
def test_a_large_result_reuses_its_pages(way, tmp_path):
    x = torch.ones(10 << 20)  # Beyond the size for which malloc keeps memory.
    fast = doubling(way, x, tmp_path)
    for _ in range(3):
        fast(x)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    assert all(fast(x)[-1] == 2 for _ in range(10))
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 100


def swapping(change):
    def run(model, new):
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            change(model, new)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)

    return run


def offloaded_and_back(model, new):
    storage = model[0].weight.untyped_storage()
    nbytes = storage.nbytes()
    storage.resize_(0).resize_(nbytes)
    model.load_state_dict(new)


CHANGES = [
    lambda model, new: model.load_state_dict(new),
    swapping(lambda model, new: model.load_state_dict(new)),
    swapping(lambda model, new: model.half().float()),
    lambda model, new: torch.utils.swap_tensors(model[0].weight, nn.Parameter(new["0.weight"])),
    lambda model, new: model.bfloat16().float(),
    lambda model, new: model.load_state_dict(new, assign=True),
    lambda model, new: setattr(model[0].weight, "data", new["0.weight"]),
    lambda model, new: model[0].weight.data.copy_(new["0.weight"]),
    lambda model, new: model.to_empty(device="cpu").load_state_dict(new),
    offloaded_and_back,
    lambda model, new: model.share_memory()[0].bias.add_(1),
    lambda model, new: model.__setitem__(0, copy.deepcopy(model[0])) or model.load_state_dict(new),
]


@pytest.mark.parametrize("way", ["torch", "satura"])
def test_frozen_weights_can_be_loaded_and_converted_in_any_way(way):
    model, x = nn.Sequential(nn.Linear(24, 20)), torch.randn(3, 24)
    fast = compiled(model, freeze=True) if way == "torch" else satura.compile(model, x, budget=0, strict=True)
    fast(x)
    for change in CHANGES:
        change(model, {name: torch.randn_like(value) for name, value in model.state_dict().items()})
        torch.testing.assert_close(fast(x), model(x))


def test_a_frozen_weight_can_be_transposed_in_its_own_memory():
    model, x = nn.Linear(24, 24), torch.randn(3, 24)
    fast = satura.compile(model, x, budget=0, strict=True)
    for _ in range(3):
        torch.testing.assert_close(fast(x), model(x))
        model.weight.data = model.weight.data.t()


TYPES = [
    torch.uint8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
]


def random_bits(dtype):
    return torch.randint(256, (64, 80), dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize(
    "source", [x if x in (torch.uint8, torch.float32) else pytest.param(x, marks=pytest.mark.slow) for x in TYPES]
)
def test_a_view_as_another_dtype_is_computed_with(source):
    def fn(x):
        return [x.flip(0).view(dtype).flip(1) for dtype in TYPES]

    x = random_bits(source)
    x = x.nan_to_num() if source in (torch.float16, torch.bfloat16) else x
    torch.testing.assert_close(compiled(fn)(x), fn(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_integers_that_are_carried_as_halves_keep_their_bits(half):
    def fn(n, h):
        there_and_back = (n + 1).view(half).T.view(torch.int16) + 1
        return (n + 2).view(half), there_and_back, h.view(torch.int16) + 1, n[1:].view(torch.int32)

    n = torch.arange(-(2**15), 2**15, dtype=torch.int16).reshape(256, 256)
    h = n.clone().view(half)
    found = compiled(fn)(n, h)
    for ours, theirs in zip(found, fn(n, h), strict=True):
        assert ours.dtype == theirs.dtype
        assert torch.equal(ours.view(torch.int16), theirs.view(torch.int16))
    assert found[3].data_ptr() == n[1:].data_ptr()


class Exponent(nn.Module):
    def __init__(self, both):
        super().__init__()
        self.both = both

    def forward(self, x):
        y = x * 3
        return (y, y.view(torch.int32)) if self.both else (y.view(torch.int32) >> 23 << 23).view(torch.float32) + 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:emulated", marks=pytest.mark.slow)])
def test_a_view_as_another_dtype_is_saved(tmp_path, device):
    x = torch.randn(5, 7)
    satura.compile(Exponent(False), x, budget=0, strict=True, device=device).save(tmp_path / "plan")
    torch.testing.assert_close(satura.load(tmp_path / "plan")(x), Exponent(False)(x))
    fast = satura.compile(Exponent(True), x, budget=0, strict=True, device=device)
    torch.testing.assert_close(fast(x), Exponent(True)(x))
    with pytest.raises(UnsupportedError, match="float32 as int32"):
        fast.save(tmp_path / "plan")
