"""`satura.profile` of what comes from PyTorch."""

import copy
import warnings

import numpy as np
import pytest
import torch
from browser import BROWSER, QUIET
from playwright.sync_api import sync_playwright
from torch import nn

import satura
from satura.compiler import background
from satura.errors import UnsupportedError

HOSTILE = "<img src=x onerror=alert(1)> & {{7*7}}"

pytestmark = pytest.mark.filterwarnings("ignore:Satura cannot compile")


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(program, dynamic=None, **options):
    return torch.compile(program, backend="satura", dynamic=dynamic, options={"budget": 0, **options})


def names(profile):
    return {name for x in profile.kernels for name in x.layers}


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Tanh(), nn.Tanh()

    def forward(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        return self.second(torch.fft.fft(x).real.contiguous())


class Stack(nn.Module):
    def __init__(self, name="b"):
        super().__init__()
        self.blocks = nn.ModuleDict({"a": Broken(), name: Broken()})

    def forward(self, x):
        for block in self.blocks.values():
            x = block(x)
        return torch.sinh(x)  # A break in a loop makes Dynamo leave this frame to PyTorch.


@torch.no_grad()
def test_a_graph_that_serves_two_layers_is_listed_under_each_with_what_pytorch_runs():
    profile = satura.profile(compiled(Stack()), torch.randn(4, 8), seconds=0)
    assert names(profile) >= {f"blocks.{block}.{layer}" for block in "ab" for layer in ("first", "second")}
    assert ({x.calls for x in profile.kernels}, len(profile.plans)) == ({1}, 2)
    eager = {(x.op, x.layer): x for x in profile.pytorch}
    assert "complex64" in eager["aten._fft_r2c", "blocks.b"].why
    assert eager["aten._fft_r2c", "blocks.a"].seconds > 0
    assert [op for (op, _), x in eager.items() if "outside" in x.why] == ["aten.sinh"]
    [cause] = profile.graph_breaks
    assert cause.startswith(f"test_profile_torch.py:{Broken.forward.__code__.co_firstlineno + 2}: ")
    assert (profile.original.name, profile.original.relative_error < 1e-5) == ("eager PyTorch", True)
    assert all(text in str(profile) for text in ("PyTorch still runs", cause, "blocks.a.first", "aten.sinh"))


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(4, 8))
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        self.keys.index_copy_(0, self.position, x.mul_(2))
        self.position.add_(1)
        return self.keys.sum(0)


@pytest.mark.parametrize(
    "way", [pytest.param("dynamo", marks=pytest.mark.slow), "module", pytest.param("exported", marks=pytest.mark.slow)]
)
@torch.no_grad()
def test_a_cache_and_a_written_input_stay_as_they_were(way):
    model, x = Cached(), torch.ones(1, 8)
    source = torch.export.export(model, (x.clone(),)) if way == "exported" else model
    fast, x = (compiled(model), x) if way == "dynamo" else (satura.compile(source, x, budget=0), x.numpy())
    assert fast(copy.deepcopy(x)).tolist() == [2] * 8
    profile = satura.profile(fast, x, seconds=0.05)  # Far more calls than the cache has rows.
    assert (profile.original.relative_error, profile.pytorch) == (0, [])
    assert all(kernel.layers for kernel in profile.kernels)
    assert x.tolist() == [[1] * 8]
    assert fast(x).tolist() == [4] * 8


def test_while_a_graph_compiles_in_the_background_pytorch_is_said_to_run_it(monkeypatch):
    monkeypatch.setattr(background.Job, "ensure_queued", lambda _: None)
    profile = satura.profile(compiled(nn.Sequential(nn.Tanh()), background=True), torch.ones(4), seconds=0)
    assert profile.kernels == []
    assert [(x.op, x.layer, "background" in x.why) for x in profile.pytorch] == [("aten.tanh", "0", True)]
    assert "0 kernels" in str(profile)


def test_a_graph_that_failed_is_listed_with_its_fault(monkeypatch):
    monkeypatch.setattr("satura.torch.backend._trace", lambda *_: 1 / 0)
    with warnings.catch_warnings(action="ignore"):
        [row] = satura.profile(compiled(lambda x: x.sin()), torch.ones(4), seconds=0).pytorch
    assert (row.op, row.why) == ("a whole graph", "Satura failed (ZeroDivisionError: division by zero)")


def test_another_back_end_is_refused():
    with pytest.raises(UnsupportedError, match="ran nothing that Satura compiled"):
        satura.profile(torch.compile(nn.Tanh(), backend="eager"), torch.ones(4))


def test_a_lazy_module_is_refused_untouched():
    model = nn.LazyLinear(4)
    with pytest.raises(UnsupportedError, match="call it once first"):
        satura.profile(compiled(model), torch.ones(4))
    assert model.has_uninitialized_params()


@pytest.mark.slow
def test_a_training_step_shows_both_passes_and_trains_nothing():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    fast, optimiser, leaf = compiled(model), torch.optim.SGD(model.parameters(), 0.1), torch.randn(16, 8)
    x = leaf.requires_grad_().exp()

    def step(x):
        (loss := fast(x).square().mean()).backward()
        optimiser.step()
        return loss

    before, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    profile = satura.profile(step, x, seconds=0)
    assert names(profile) >= {"0", "1", "0 (backward)", "1 (backward)"}
    assert [x.layer for x in profile.pytorch if x.op == "dropout_mask"] == ["2"]
    assert profile.original.relative_error < 1e-5
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [weight.grad for weight in (leaf, *model.parameters())] == [None] * 5
    assert torch.get_rng_state().equal(seed)
    x.sum().backward()  # The user's own graph is not used up.


@pytest.mark.slow
@torch.no_grad()
def test_sizes_that_vary_need_no_new_plan_and_frozen_weights_stay_packed(monkeypatch):
    fast = compiled(nn.Sequential(nn.Linear(32, 48, bias=False)), dynamic=True, freeze=True)
    fast(torch.randn(20, 32))
    for name in ("compile_graph", "CompiledGraph.bind"):
        monkeypatch.setattr(f"satura.compiler.pipeline.{name}", None)
    profile = satura.profile(fast, torch.randn(300, 32), seconds=0)
    assert names(profile) == {"0"}
    assert sum(x.operations for x in profile.kernels) == pytest.approx(2 * 300 * 32 * 48, rel=0.1)


@pytest.mark.slow
@torch.no_grad()
def test_a_module_on_a_gpu_is_profiled_through_its_copies():
    model = nn.Sequential(nn.Linear(16, 16), nn.Softmax(-1))
    profile = satura.profile(compiled(model, device="webgpu", freeze=True), torch.randn(8, 16), seconds=0)
    assert names(profile) == {"0", "1"}
    assert {x.device for x in profile.kernels} == {"webgpu"}
    assert profile.original.relative_error < 1e-5


@pytest.mark.slow
def test_a_lossy_or_wrong_result_shows_as_an_error():
    model, x = nn.Sequential(nn.Softmax(-1)), np.ones((2, 4), np.float32)
    fast = satura.compile(model, x, budget=0)
    model.append(nn.Threshold(1, 0.5))
    assert satura.profile(fast, x, seconds=0).original.relative_error == pytest.approx(0.5)
    model.append(nn.Flatten(0))
    assert "its results have the shapes [(8,)], not [(2, 4)]" in str(satura.profile(fast, x, seconds=0))


@pytest.mark.slow
@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
@torch.no_grad()
def test_the_page_shows_names_as_text_and_fetches_nothing(tmp_path):
    profile = satura.profile(compiled(Stack(HOSTILE)), torch.randn(4, 8), seconds=0)
    profile.save_html(tmp_path / "page.html", title=HOSTILE)
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=BROWSER, args=QUIET).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        assert page.inner_text("h1") == HOSTILE
        assert page.locator("img, script").count() == 0
        assert page.locator("#kernels tbody tr").count() == len(profile.kernels)
        assert f"blocks.{HOSTILE}.first" in page.inner_text("#kernels")
        assert f"blocks.{HOSTILE}" in page.inner_text("#pytorch")
        assert page.locator("#roofline circle").count() == len(profile.kernels)
        page.locator("#kernels a").first.click()
        assert f"plan {profile.kernels[0].plan}, region 1" in page.inner_text(":target h2")
        assert len(requests) == 1
