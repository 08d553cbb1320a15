"""ONNX models through the public interface: calls, shapes that vary, control flow, files and their faults."""

import hashlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import satura
from satura.cli import main
from satura.compiler import pipeline
from satura.errors import DTypeError, FileFormatError, OptionError, ShapeError, UnsupportedError
from satura.frontends.onnx.model import read
from satura.ir.sizes import hint

rng = np.random.default_rng(0)
WEIGHT = rng.standard_normal((4, 3), np.float32)


def parse(text, opset=17, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def linear(rows="n"):
    return parse(
        f"g (float[{rows}, 4] x, float[3] b) => (float[{rows}, 3] y) {{ p = MatMul(x, w) y = Sub(p, b) }}", w=WEIGHT
    )


def floats(*shape):
    return rng.standard_normal(shape, np.float32)


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.fixture
def compiles(monkeypatch):
    graphs, real = [], pipeline.compile_graph
    monkeypatch.setattr(pipeline, "compile_graph", lambda graph, *rest: graphs.append(graph) or real(graph, *rest))
    return graphs


def test_inputs_go_by_position_or_by_name(compiles):
    x, b = floats(2, 4), floats(3)
    fast = satura.compile(linear(), {"b": b, "x": x}, budget=0)
    for found in (fast(x, b), fast(x, b=b), fast(b=b, x=x), fast({"b": b, "x": np.asfortranarray(x)})):
        close(found, x @ WEIGHT - b)
    assert (fast.input_names, fast.output_names, len(compiles)) == (["x", "b"], ["y"], 1)


@pytest.mark.parametrize(
    ("inputs", "named", "error", "cause"),
    [
        ([floats(2, 4)], {}, ShapeError, r"not given.*'b'"),
        ([floats(2, 4)] * 3, {}, ShapeError, "takes 2 inputs"),
        ([floats(2, 4)], {"x": floats(2, 4)}, ShapeError, "'x' was given twice"),
        ([floats(2, 4)], {"c": floats(3)}, ShapeError, "'c' is not one of"),
        ([floats(2, 5), floats(3)], {}, ShapeError, r"'x' has shape \(2, 5\).*float32\['n', 4\]"),
        ([floats(2, 4), np.zeros(3)], {}, DTypeError, "'b' has dtype float64"),
    ],
)
def test_a_bad_call_names_its_fault(inputs, named, error, cause):
    with pytest.raises(error, match=cause):
        satura.compile(linear(), budget=0)(*inputs, **named)


def test_sizes_that_no_plan_serves_are_compiled_once_whatever_the_threads(compiles):
    fast, b = satura.compile(linear(), budget=0), floats(3)
    inputs = [floats(rows, 4) for rows in (5, 1, 0) * 8]
    with ThreadPoolExecutor(8) as pool:
        for x, found in zip(inputs, pool.map(lambda x: fast(x, b), inputs), strict=True):
            close(found, x @ WEIGHT - b)
    assert len(compiles) == 2  # No symbol is zero.


def test_the_oldest_plan_is_dropped_with_a_warning(monkeypatch, compiles):
    monkeypatch.setattr("satura.onnx.planned.MAX_PLANS", 1)
    fast, x, b = satura.compile(linear(), floats(1, 4), floats(3), budget=0), floats(1, 4), floats(3)
    for rows in (floats(0, 4), x):
        with pytest.warns(UserWarning, match="fewer sizes"):
            close(fast(rows, b), rows @ WEIGHT - b)
    assert len(compiles) == 3


def test_an_input_that_gives_an_axis_is_followed_and_a_saved_plan_checks_it(tmp_path, compiles):
    fast = satura.compile(parse("g (float[2, 3] x, int64 a) => (float[2, 3] y) { y = CumSum(x, a) }"), budget=0)
    for axis in (0, 1, 0):
        x = floats(2, 3)
        close(fast(x, np.array(axis)), x.cumsum(axis))
    assert len(compiles) == 2
    fast.save(tmp_path / "plan")
    close((loaded := satura.load(tmp_path / "plan"))(x, np.array(0)), x.cumsum(0))
    with pytest.raises(ShapeError, match=r"input 'a' is \[1\], but .* for \[0\]"):
        loaded(x, np.array(1))


MERGED = """g (float[b, 1, n, 4] x, float[b, 1, m, 4] past, float[b, 1, n, 4] crossed, bool[1] cached) => (float[] y) {
    y = If(cached) <then_branch = p () => (float[] u) { u = Concat<axis=2>(past, x) },
                    else_branch = q () => (float[] v) { v = Neg(x) }>
}"""


def test_one_saved_plan_serves_both_sides_of_a_merged_decoder(tmp_path):
    satura.compile(parse(MERGED), budget=0).save(tmp_path / "plan")
    loaded, x, empty = satura.load(tmp_path / "plan"), floats(2, 1, 3, 4), floats(1, 1, 0, 4)
    close(loaded(x, empty, empty, np.array([False])), -x)
    close(loaded(x[:, :, :1], -x, x, np.array([True])), np.concatenate([-x, x[:, :, :1]], 2))


def test_a_decoder_is_tuned_for_one_token_and_saved_with_a_plan_for_its_empty_cache(tmp_path, compiles):
    model = parse("""g (float[b, 1, n, 4] x, float[b, 1, m, 4] k, float[b, 1, m, 4] v)
        => (float[] y, float[] keys, float[] values) {
        keys = Concat<axis=2>(k, x)  values = Concat<axis=2>(v, x)  y = ReduceMax<axes=[1], keepdims=0>(x) }""")
    satura.compile(model, budget=0).save(tmp_path / "plan")
    assert [list(map(hint, graph.inputs[0].shape)) for graph in compiles] == [[1, 1, 1, 4], [2, 1, 128, 4]]
    loaded, x, cache = satura.load(tmp_path / "plan"), floats(3, 1, 5, 4), [floats(3, 1, 0, 4)] * 2
    for step in (1, 2):
        _, *cache = loaded(x, *cache)
        close(cache[1], np.tile(x, (step, 1)))


def test_an_initializer_that_is_also_an_input_is_a_default():
    model = parse("g (float[4, 3] w, float[3] x) => (float[4, 3] y) { y = Add(x, w) }", w=WEIGHT)
    fast, x = satura.compile(model, budget=0), floats(3)
    close(fast(x, w=WEIGHT * 2), x + WEIGHT * 2)
    close(fast(x), x + WEIGHT)


def test_functions_sequences_and_a_loop_that_ends_its_stack_early_are_written_out():
    model = parse("""
        g (float[3] x, seq(float[]) more) => (float[3] y, float[?, 3] steps, seq(float[]) all) {
            limit = Size(x)  go = Constant<value = bool {1}>()
            y, steps = Loop("", go, x)
            <body = turn (int64 i, bool c, float[3] v) => (bool on, float[3] w, float[3] seen) {
                w = own.Leak<slope=0.5>(v)  seen = own.Leak(v)  on = Less(i, limit)
            }>
            all = SequenceInsert(more, y)
        }
        <domain: "own", opset_import: ["": 17]>
        Leak<slope: float = 0.25>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""")
    y, steps, joined = satura.compile(model, budget=0)(np.float32([-16, 1, -32]), [np.float32([7])])
    assert y.tolist() == [-1, 1, -2]
    assert steps.tolist() == [[-4 / 2**n, 1, -8 / 2**n] for n in range(4)]
    assert [part.tolist() for part in joined] == [[7], [-1, 1, -2]]


@pytest.mark.slow
def test_an_exported_layer_leaves_no_shape_arithmetic_and_its_attention_is_one_kernel():
    model = parse(
        """g (float[b, n, 32] x) => (float[b, 2, n, 16] y) {
        mean = ReduceMean<axes=[-1]>(x)  c = Sub(x, mean)  two = Constant<value_float=2.0>()  square = Pow(c, two)
        var = ReduceMean<axes=[-1]>(square)  std = Sqrt(var)  normal = Div(c, std)
        shape = Shape(x)  first = Constant<value_ints=[0, 1]>()  lead = Gather(shape, first)
        rest = Constant<value_ints=[2, -1]>()  target = Concat<axis=0>(lead, rest)  heads = Reshape(normal, target)
        q = Transpose<perm=[0, 2, 1, 3]>(heads)  k = Transpose<perm=[0, 2, 3, 1]>(heads)
        scores = MatMul(q, k)  weights = Softmax<axis=3>(scores)  y = MatMul(weights, q)
    }""",
        opset=13,
    )
    x = floats(1, 512, 32)
    fast = satura.compile(model, x, budget=0)
    close(fast(x), ReferenceEvaluator(model).run(None, {"x": x})[0])
    text = fast.explain()
    assert "2 kernels in a call" in text
    assert "i64" not in text


def test_the_backend_runs_models_and_nodes():
    backend, x, b = satura.onnx.Backend, floats(2, 4), floats(3)
    assert backend.supports_device("CPU")
    results = backend.prepare(linear(2), budget=0).run([x, b])
    close(results["y"], x @ WEIGHT - b)
    assert results[0] is results["y"]
    node = onnx.helper.make_node("Softmax", ["x"], ["y"], axis=0)
    close(backend.run_node(node, [x], opset_version=11, budget=0)[0], np.exp(x) / np.exp(x).sum())
    with pytest.raises(OptionError, match="budgte"):
        backend.prepare(linear(2), budgte=0)


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    onnx.save(linear(2), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_the_command_compiles_a_model_with_external_data_and_no_pytorch(external):
    script = "import sys; sys.modules['torch'] = None; from satura.cli import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", script, "compile", external, "--budget", "0", "--device", "cpu"], check=True)
    loaded, x, b = satura.load(external.with_suffix(".satura")), floats(2, 4), floats(3)
    close(loaded(x, b), x @ WEIGHT - b)
    with pytest.raises(ShapeError, match="compiled for"):
        loaded(floats(3, 4), b)


def test_the_command_asks_for_examples_only_where_it_needs_them(tmp_path, capsys):
    onnx.save(linear(), tmp_path / "model.onnx")
    assert main(["compile", str(tmp_path / "model.onnx"), "--budget", "0"]) == 0
    assert main(["bench", str(tmp_path / "model.satura"), "--seconds", "0"]) == 0
    assert main(["compile", str(tmp_path / "model.onnx"), "--tolerance", "1e-3"]) == 1
    assert "examples of its inputs ('x': float32['n', 4]" in (printed := capsys.readouterr()).err
    assert "3 calls on [32, 4], [3]" in printed.out


def test_a_file_cut_anywhere_is_refused(tmp_path):
    whole, path = linear(2).SerializeToString(), tmp_path / "model.onnx"
    for length in range(len(whole) - len(linear().opset_import[-1].SerializeToString()) - 2):
        path.write_bytes(whole[:length])
        with pytest.raises(FileFormatError, match="truncated"):
            satura.compile(path)


def test_external_data_that_is_missing_or_short_is_named(external):
    with pytest.raises(FileFormatError, match=r"'weights\.bin'.*not loaded"):
        satura.compile(onnx.load(external, load_external_data=False))
    data = external.with_name("weights.bin")
    for damage in (lambda: data.write_bytes(b"short"), data.unlink):
        damage()
        with pytest.raises(FileFormatError, match=r"external data 'weights\.bin' of tensor 'w'"):
            satura.compile(external)


@pytest.mark.parametrize("location", ["../outside.bin", "{outside}", "link.bin"])
def test_external_data_stays_in_the_models_folder(external, location):
    outside = external.with_name("weights.bin").rename(external.parent.parent / "outside.bin")
    external.with_name("link.bin").symlink_to(outside)
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(outside=outside)
    external.write_bytes(model.SerializeToString())
    with pytest.raises(FileFormatError, match=r"external data.*leaves the model's folder"):
        satura.compile(external)


def test_a_model_and_its_data_may_both_be_links_into_one_folder(external):
    (blobs := external.parent.with_name("blobs")).mkdir()
    for number, link in enumerate((external, external.with_name("weights.bin"))):
        link.symlink_to(link.rename(blobs / str(number)))
    x, b = floats(2, 4), floats(3)
    close(satura.compile(external, budget=0)(x, b), x @ WEIGHT - b)


def into_hub_cache(file, name, shared, repository="models--owner--linear"):
    """Move a file into a cache with huggingface_hub's own functions, as a download does. Gives its snapshot's link."""
    cache, digest = file.parent.with_name("hub"), hashlib.sha256(file.read_bytes()).hexdigest()
    blob, link = cache / repository / "blobs" / digest, cache / repository / "snapshots" / ("7" * 40) / name
    for path in (blob, link):
        path.parent.mkdir(parents=True, exist_ok=True)
    file.rename(blob)
    if shared:
        store = pytest.importorskip("huggingface_hub.utils._shared_blobs")
        size = blob.stat().st_size
        store.publish_blob_to_shared_store(blob_path=str(blob), xet_hash=digest, cache_dir=cache, expected_size=size)
        assert blob.is_symlink()
    pytest.importorskip("huggingface_hub.file_download")._create_symlink(str(blob), str(link))
    return link


@pytest.mark.parametrize("folder", ["", "onnx/fp32/"])
@pytest.mark.parametrize("data_is_shared", [False, True])
@pytest.mark.parametrize("model_is", ["a blob", "shared", "a plain file", "linked from outside"])
def test_external_data_in_hugging_faces_cache(external, folder, data_is_shared, model_is):
    data = into_hub_cache(external.with_name("weights.bin"), f"{folder}weights.bin", data_is_shared)
    if model_is == "a plain file":
        model = external.rename(data.with_name("model.onnx"))
    else:
        model = into_hub_cache(external, f"{folder}model.onnx", model_is != "a blob")
    if model_is == "linked from outside":
        external.with_name("weights.bin").symlink_to(data)
        external.symlink_to(model)
        model = external
    np.testing.assert_array_equal(read(model).weights["w"], WEIGHT)


@pytest.mark.parametrize("way", ["outside", "past the store", "another's blob", "another's entry", "unmarked", "loop"])
def test_links_in_hugging_faces_cache_lead_nowhere_else(external, way):
    owner = "models--other--linear" if way.startswith("another") else "models--owner--linear"
    data = into_hub_cache(external.with_name("weights.bin"), "weights.bin", way != "another's blob", owner)
    model, real = into_hub_cache(external, "model.onnx", shared=True), data.resolve()
    blob = data.parent / data.readlink()
    if way.startswith("another"):
        model.with_name("weights.bin").symlink_to(blob)
    elif way == "unmarked":
        (real.parents[1] / ".huggingface-shared-blobs").unlink()
    else:
        outside, link = real.rename(external.with_name("outside.bin")), real if way == "past the store" else blob
        link.unlink(missing_ok=True)
        link.symlink_to(data if way == "loop" else outside)
    with pytest.raises(FileFormatError, match="leads to itself" if way == "loop" else "leaves the model's folder"):
        satura.compile(model)


def test_a_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "model.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n")
    with pytest.raises(FileFormatError, match="git lfs pull"):
        satura.compile(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("body", "error", "cause"),
    [
        (
            "a = own.Frobnicate(x) y = Det(a)",
            UnsupportedError,
            r"own\.Frobnicate: .*\n  Det: .*\n.*lacks own\.Frobnicate too",
        ),
        ("y = Gelu(x)", UnsupportedError, "Gelu: it is unknown in the model's opsets"),
        ("y = Relu(later) later = Relu(x)", FileFormatError, "nothing defines 'later'"),
        ("y = Relu<slope=2>(x)", FileFormatError, "slope"),
        ("y = Add(x)", FileFormatError, "Add.*input size 1"),
        ("t = Transpose(x) y = Add(x, t)", ShapeError, "Add.*do not broadcast"),
        ("y = DepthToSpace<blocksize=2>(x)", ShapeError, "DepthToSpace: it does not fit"),
    ],
)
def test_a_bad_node_is_named(body, error, cause):
    with pytest.raises(error, match=cause):
        satura.compile(parse(f"g (float[2, 3] x) => (float[2, 3] y) {{ {body} }}"))


@pytest.mark.parametrize(
    ("body", "cause"),
    [("y = Relu(later)", "nothing defines"), (f"s = Constant<value_ints={[1] * 17}>() y = Expand(x, s)", "17 dims")],
)
def test_a_fault_that_no_size_would_cure_is_raised_without_examples(body, cause):
    with pytest.raises((FileFormatError, UnsupportedError), match=cause):
        satura.compile(parse(f"g (float[b, n] x) => (float[] y) {{ {body} }}"))


def test_a_newer_opset_is_refused():
    with pytest.raises(UnsupportedError, match="opset 999"):
        satura.compile(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }", opset=999))


def test_names_of_any_spelling_stay_out_of_the_code(tmp_path):
    model, x, b = linear(), floats(2, 4), floats(3)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "*/ marker(); \\1"
    names = {name: f'{name}"); marker(); /* \\\n#error \0 é' for name in "xbwpy"} | {"b": "self"}
    for item in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        item.name = names[item.name]
    for node in model.graph.node:
        node.name = names["p"]
        node.input[:], node.output[:] = [names[name] for name in node.input], [names[name] for name in node.output]
    fast = satura.compile(model, budget=0)
    close(fast(**{names["x"]: x, "self": b}), x @ WEIGHT - b)
    close(satura.onnx.Backend.run_model(model, [x, b], budget=0)[names["y"]], x @ WEIGHT - b)
    fast.save(tmp_path / "plan")
    loaded = satura.load(tmp_path / "plan")
    for found in (loaded(**{names["x"]: x, "self": b}), loaded({"self": b, names["x"]: x}), loaded(x, self=b)):
        close(found, x @ WEIGHT - b)
    with pytest.raises(ShapeError, match=r"not given.*'self'"):
        loaded(x)
    assert "marker" not in "".join(loaded.interface.summary.sources) != ""


def _doubling(levels):
    head = '<domain: "own", opset_import: ["": 17, "own": 1]>'
    calls = (f"{head} F{n}(a) => (c) {{ b = own.F{n + 1}(a) c = own.F{n + 1}(b) }}" for n in range(levels))
    return f"y = own.F0(x) }} {' '.join(calls)} {head} F{levels}(a) => (b) {{ b = Neg(a)"


_TURN = "<body = t (int64 i, bool c, float[2] v) => (bool d, float[2] w) { d = Identity(c) w = Neg(v) }>"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (" ".join(["y = Neg(x)"] * 50_001), "50,001 ops"),
        (f'go = Constant<value = bool {{1}}>() y = Loop("", go, x) {_TURN}', "ops"),
        (f'y = Loop("", "", x) {_TURN}', "never ends"),
        (_doubling(25), "ops"),
        (_doubling(40), "levels"),
        ("s = Constant<value_ints=[1000000, 1000000, 2]>() y = Expand(x, s)", "elements in a tensor"),
        (f"s = Constant<value_ints={[1] * 17}>() y = Expand(x, s)", "17 dims"),
        (
            "s = Constant<value_ints=[1000000000]>() t = ConstantOfShape<value=int64[1] {1}>(s) y = Expand(x, t)",
            "computed",
        ),
    ],
    ids=range(8),
)
def test_a_model_past_a_limit_is_refused(body, cause):
    with pytest.raises(UnsupportedError, match=cause):
        satura.compile(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}"))


def test_the_node_suite_resumes_only_from_the_same_source_code(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "suites")
    import onnx_nodes

    judged = []
    monkeypatch.setattr(sys, "argv", ["onnx_nodes.py", "--json", str(tmp_path / "onnx.json")])
    monkeypatch.setattr(onnx_nodes, "cases", lambda: [SimpleNamespace(name="test_abs")])
    monkeypatch.setattr(onnx_nodes, "judge", lambda *_: judged.append(source) or {"outcome": "pass", "reason": ""})
    monkeypatch.setattr(onnx_nodes.source_code, "digest", lambda *_: source)
    for source in ("old", "old", "new"):  # noqa: B007
        onnx_nodes.main()
    assert judged == ["old", "new"]


@pytest.mark.slow
def test_every_node_test_is_lowered_rightly_or_refused(tmp_path):
    suite, report = Path(__file__).parents[2] / "suites" / "onnx_nodes.py", tmp_path / "onnx.json"
    subprocess.run([sys.executable, suite, "--reference", "--json", report], check=True)
    outcomes = [result["outcome"] for result in json.loads(report.read_text())["results"].values()]
    assert outcomes.count("pass") >= 0.92 * len(outcomes) > 0


@pytest.mark.slow
def test_minilm_matches_onnx_runtime_at_several_sizes_from_one_saved_plan(monkeypatch, tmp_path):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    import onnxruntime
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    satura.compile(path, budget=0).save(tmp_path / "plan")
    monkeypatch.setenv("CC", "no-such-cc")
    fast, peer = satura.load(tmp_path / "plan"), onnxruntime.InferenceSession(path)
    for batch, length in [(1, 1), (1, 7), (5, 1), (3, 33), (12, 12), (32, 32), (8, 128), (1, 512)]:
        inputs = {
            "input_ids": rng.integers(0, 30522, (batch, length)),
            "attention_mask": (np.arange(length) <= rng.integers(0, length, (batch, 1))).astype(np.int64),
            "token_type_ids": rng.integers(0, 2, (batch, length)),
        }
        np.testing.assert_allclose(fast(inputs), peer.run(None, inputs)[0], atol=5e-5)
