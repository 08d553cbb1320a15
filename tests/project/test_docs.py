"""The examples in the docs give the values that NumPy or eager PyTorch does."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/flash-attention.md"  # Its blocks are one program, which asserts what the text says.
RECIPES = ROOT / "docs/recipes.md"  # They need published models, so test_recipes.py runs them.
GENERATE = ROOT / "docs/generate.md"  # So does this one, and test_generate_models.py runs it.


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    if page not in (TUTORIAL, RECIPES, GENERATE)
    for number, code in enumerate(blocks(page))
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_escapes_under_another_label(page):
    openings = re.findall(r"^.*```.*", page.read_text(encoding="utf-8"), re.MULTILINE)[::2]
    in_a_browser = {"```js"} if page.name == "browser.md" else set()  # tests/web runs that one.
    assert set(openings) <= {"```python", "```sh", "```text", *in_a_browser}


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def rms_norm(x):
    return x / np.sqrt(np.mean(np.square(x, dtype=np.float64), -1, keepdims=True) + 1e-6)


# Each check takes an example's variables and the inputs that it drew, and yields results with their references. Many
# examples compute on ones, which hide most faults, so their programs also run on noise.


def eager(names, drawn):
    with torch.no_grad():
        yield names["y"], names["model"](drawn[-1])


def training(names, drawn):
    model = torch.nn.Sequential(
        torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 1)
    )  # It has the same seed.
    optimiser = torch.optim.AdamW(model.parameters())
    for batch in drawn:
        optimiser.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimiser.step()
    yield names["y"], loss.item()
    for found, wanted in zip(names["model"].parameters(), model.parameters(), strict=True):
        yield found.grad, wanted.grad


def classifier(names, _):
    for x, y in ((names["x"], names["y"]), (noise(32, 64), names["fast"](noise(32, 64)))):
        yield y, softmax(rms_norm(x) @ names["weight"], -1)


def centring(names, _):
    yield names["y"], np.zeros((1000, 64))
    yield names["centre"](noise(77, 64)), noise(77, 64) - noise(77, 64).mean(0)


def emulated_softmax(names, _):
    yield names["y"], softmax(2 * names["x"], -1)


def layer_gradient(names, _):
    x, w, b = (np.asarray(x, np.float64) for x in (names["x"], names["weights"]["w"], names["weights"]["b"]))
    chances = softmax(x @ w + b, -1)
    yield names["y"], x.T @ (chances[:, :1] * (np.eye(16)[0] - chances))
    yield names["fast"](names["weights"], noise(8, 16)), softmax(noise(8, 16) @ w + b, -1)


def swish_gradient(names, _):
    x = names["x"].astype(np.float64)
    for found in (names["y"], names["leaf"].grad):
        yield found, expit(x) * (1 + x * expit(-x))


def predefined_norm(names, _):
    x, w1, w2 = (names[name].astype(np.float64) for name in ("x", "w1", "w2"))
    yield names["y"], rms_norm(x + np.maximum(x @ w1, 0) @ w2) * names["gain"]


def onnx_scores(names, _):
    yield names["y"], np.full((500, 4), 0.25)
    yield names["fast"](noise(9, 16), noise(16, 4)), softmax(noise(9, 16) @ noise(16, 4), -1)


def profiled(names, _):
    profile = names["profile"]
    assert {name for kernel in profile.kernels for name in kernel.layers} == {"0", "1", "2"}
    yield profile.original.relative_error, 0


def rounded_product(names, _):
    exact = np.maximum(names["x"] @ names["weight"], 0)
    yield max(np.linalg.norm(names["y"] - exact) / np.linalg.norm(exact), 5e-2), 5e-2


CHECKS = {
    "README.md-0": eager,
    "gpu.md-0": emulated_softmax,
    "jax.md-0": layer_gradient,
    "jax.md-1": swish_gradient,
    "onnx.md-0": onnx_scores,
    "precision.md-0": rounded_product,
    "predefined-ops.md-0": predefined_norm,
    "profiling.md-0": profiled,
    "pytorch.md-0": training,
    "usage.md-0": eager,
    "usage.md-1": classifier,
    "usage.md-2": centring,
}


@pytest.mark.parametrize("name", sorted({*EXAMPLES, *CHECKS}))
def test_an_example_computes_its_result(name, monkeypatch):
    assert name in CHECKS, "a new example needs a reference"
    names, drawn, randn = {}, [], torch.randn

    def recorded(*args, **options):
        drawn.append(randn(*args, **options))
        return drawn[-1]

    torch.manual_seed(0)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "randn", recorded)
        exec(EXAMPLES[name], names)
    torch.manual_seed(0)
    for found, wanted in CHECKS[name](names, drawn):
        assert np.shape(found) == np.shape(wanted)
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=2e-5, equal_nan=False)


def test_the_tutorial_ends_in_a_streaming_loop(capsys):
    exec("\n".join(blocks(TUTORIAL)), {})
    printed = capsys.readouterr().out
    assert "stream " in printed
    assert "change" in printed


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for name, place in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if place:
            assert place in map(anchor, re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_source_file_that_is_named_exists(page):
    files = [
        f"/{x.relative_to(ROOT)}"
        for top in ("src", "tests", "bench", "tools", "suites")
        for x in (ROOT / top).rglob("*")
    ]
    named = re.findall(r"[` ]([\w./]+(?:\.(?:py|egg|toml|h|c|wgsl)|/))`", page.read_text(encoding="utf-8"))
    missing = [x for x in named if not any(file.endswith("/" + x.rstrip("/")) for file in files)]
    assert [x for x in missing if not (ROOT / x).exists()] == []


def test_the_tables_of_rules_are_complete():
    rules = "\n".join(path.read_text(encoding="utf-8") for path in (ROOT / "src/satura/egraph/rules").iterdir())
    page = (
        (ROOT / "docs/search-space.md").read_text(encoding="utf-8").replace("`apply0` to", "`apply0` `apply1` `apply2`")
    )
    assert [name for name in re.findall(r':name "([^"]+)"', rules) if f"`{name}`" not in page] == []
