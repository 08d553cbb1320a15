"""Exported models in a real browser. Its WGSL compiler is not the one that the other WebGPU tests use."""

from pathlib import Path

import numpy as np
import pytest
from browser import as_array, evaluate, feed, opened
from extraction import assert_matches_reference
from onnx import parser
from test_gpu_programs import PROGRAMS, example
from test_onnx_loops import MODELS, assert_agrees, model_of

import satura
from satura.cli import main
from satura.web.export import TARGET, export

MANUAL = Path(__file__).parents[2] / "docs/browser.md"
RUN_EACH = """
    const model = await (await import(given.module)).load(), results = [];
    for (const feeds of given.calls) results.push(await model.run(feeds));
    model.destroy();
    return results;"""
LOOKUP = """<ir_version: 10, opset_import: ["" : 20]>
    lookup (int64[n] ids) => (float[2, n] scores) <float[3, 2] table = {1, 2, 3, 5, 8, 13}> {
        rows = Gather(table, ids)
        turned = Transpose(rows)
        scores = Softmax(turned)
    }"""


def run_each(page, module, *calls):
    given = {"module": module, "calls": [{name: feed(x) for name, x in feeds.items()} for feeds in calls]}
    return [{name: as_array(x) for name, x in outputs.items()} for outputs in evaluate(page, RUN_EACH, given)]


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    """An export of a model with a symbolic size, whose file has a name that must stay text."""
    folder = tmp_path_factory.mktemp("web")
    model = folder / "<img src=x> {{7*7}}.onnx"
    model.write_bytes(parser.parse_model(LOOKUP).SerializeToString())
    assert main(["compile", str(model), "--web", str(folder / "site")]) == 0
    return folder / "site"


def test_one_export_serves_every_length_and_names_what_is_wrong_with_an_input(lookup):
    script = """
        const model = await (await import("./model.js")).load(), ids = { data: [2, 0], shape: [2] };
        const wrong = [
            {}, { ids, other: ids }, { ids: { data: [0], shape: [1, 1] } }, { ids: { data: [0], shape: [2] } },
            { ids: { data: new Int32Array(2), shape: [2] } }, { ids: { data: [], shape: [0] } },
            { ids: { data: [0, 3], shape: [2] } },
        ];
        const errors = await Promise.all(wrong.map((feeds) => failure(() => model.run(feeds))));
        return [errors, await model.run({ ids })];"""
    calls = [{"ids": np.arange(n) % 3} for n in (1, 700, 5)]
    with opened(lookup) as page:
        (errors, after), found = evaluate(page, script), run_each(page, "./model.js", *calls)
        with page.expect_console_message(lambda message: "[2, 3]" in message.text):
            page.add_script_tag(content=MANUAL.read_text("utf-8").split("```js")[1].split("```")[0], type="module")
        page.get_by_label("Shape").fill("2")
        page.get_by_role("button").click()
        page.get_by_text("That took").wait_for()
        assert page.inner_text("#outputs") == "scores [2, 2]\n0.5, 0.5, 0.5, 0.5"
        assert page.inner_text("h1") == "<img src=x> {{7*7}}"
    causes = "needs its data", 'no input "other"', "[1,1], not [1]", "1 elements", "BigInt64Array", "n is 0", "index"
    assert [cause in error for cause, error in zip(causes, errors, strict=True)] == [True] * len(causes), errors
    for ids, scores in zip(
        [[2, 0], *(x["ids"] for x in calls)], [as_array(after["scores"]), *(x["scores"] for x in found)], strict=True
    ):
        powers = np.exp(np.array([[1, 3, 8], [2, 5, 13]])[:, ids])
        np.testing.assert_allclose(scores, powers / powers.sum(1, keepdims=True), rtol=1e-4)


def test_a_browser_without_webgpu_gets_a_clear_message(lookup):
    with opened(lookup, webgpu=False) as page:
        page.get_by_text("offers no adapter").wait_for()
        page.add_init_script("Object.defineProperty(navigator, 'gpu', { value: undefined })")
        page.reload()
        page.get_by_text("This browser has no WebGPU").wait_for()
        assert page.locator("form").is_hidden()


def test_only_an_earlier_export_is_written_over(lookup, tmp_path, capsys):
    [model] = lookup.parent.glob("*.onnx")
    assert main(["compile", str(model), "--web", str(lookup)]) == 0
    (tmp_path / "index.html").write_text("mine", encoding="utf-8")
    assert main(["compile", str(model), "--web", str(tmp_path)]) == 1
    assert main(["compile", str(model), "--web", str(tmp_path / "new"), "--device", "cuda:emulated"]) == 1
    errors = capsys.readouterr().err
    assert "neither an empty folder nor an earlier export" in errors
    assert "plans for WebGPU" in errors
    assert [(x.name, x.read_text(encoding="utf-8")) for x in tmp_path.iterdir()] == [("index.html", "mine")]


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_test_program_matches_the_reference_on_dawn(name, tmp_path):
    (function, *shapes), (graph, inputs) = PROGRAMS[name], example(name)
    satura.compile(function, *inputs[: len(shapes)], device=TARGET, budget=0).save(tmp_path / "plan")
    export(tmp_path / "plan", tmp_path / "site", name)
    with opened(tmp_path) as page:
        [found] = run_each(page, "./site/model.js", {f"input{at}": inputs[at] for at in range(len(shapes))})
    assert_matches_reference(graph, inputs, list(found.values()))


@pytest.mark.slow
def test_minilm_embeds_three_lengths_as_onnx_runtime_does(tmp_path):
    import onnxruntime
    from huggingface_hub import hf_hub_download

    try:
        model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError:
        pytest.skip("MiniLM cannot be downloaded")
    assert main(["compile", model, "--web", str(tmp_path / "site")]) == 0
    numbers, session = np.random.default_rng(0), onnxruntime.InferenceSession(model)
    tokens = [numbers.integers(1000, 20_000, shape) for shape in ((1, 5), (2, 19), (1, 70))]
    calls = [{"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": 0 * x} for x in tokens]
    calls[1]["attention_mask"][0, 11:] = 0
    with opened(tmp_path) as page:
        found = run_each(page, "./site/model.js", *calls)
    for feeds, outputs in zip(calls, found, strict=True):
        np.testing.assert_allclose(outputs["last_hidden_state"], session.run(None, feeds)[0], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["counted", "conditional"])
def test_loops_run_in_a_browser(name, tmp_path):
    text, feeds_at, _ = MODELS[name]
    (tmp_path / "model.onnx").write_bytes((model := model_of(text)).SerializeToString())
    assert main(["compile", str(tmp_path / "model.onnx"), "--web", str(tmp_path / "site")]) == 0
    calls = [feeds_at(n) for n in (1, 6, 900)]
    with opened(tmp_path / "site") as page:
        for found, feeds in zip(run_each(page, "./model.js", *calls), calls, strict=True):
            assert_agrees(list(found.values()), model, feeds)
