"""Published speech models, which predict their own lengths, against ONNX Runtime."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import satura

pytestmark = pytest.mark.slow
rng = np.random.default_rng(0)

ALONE = """
import sys
sys.modules["torch"] = sys.modules["onnx"] = None
import numpy as np, satura
np.save(sys.argv[3], satura.load(sys.argv[1])(dict(np.load(sys.argv[2]))))
"""


@pytest.fixture
def published(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    import onnxruntime
    from huggingface_hub import hf_hub_download

    return lambda *name: onnx.load(hf_hub_download(*name)), lambda x: onnxruntime.InferenceSession(
        x.SerializeToString()
    )


def error(found, wanted):
    assert found.shape == wanted.shape
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def test_piper_speaks_five_lengths_from_one_plan_with_no_compiler(published, tmp_path, monkeypatch):
    download, session = published
    model = download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    satura.compile(model, budget=0, strict=True).save(plan := tmp_path / "plan")
    monkeypatch.setenv("CC", "no-such-cc")
    peer, given, made = session(model), tmp_path / "in.npz", tmp_path / "out.npy"
    for length in (3, 9, 30, 61, 120):
        feeds = {"input": rng.integers(14, 60, (1, length)), "input_lengths": np.array([length])}
        feeds["scales"] = np.float32([0, 1, 0])  # no noise
        np.savez(given, **feeds)
        subprocess.run([sys.executable, "-c", ALONE, plan, given, made], check=True)
        assert error(np.load(made), peer.run(None, feeds)[0]) < 1e-3
    noisy = satura.load(plan)(feeds | {"scales": np.float32([0.667, 1, 0.8])})
    assert 0.01 < noisy.std() < 0.3


def test_kokoro_agrees_on_both_sides_of_the_phase_of_its_source(published, tmp_path):
    """The model takes the angle of spectra that are zero but for rounding, where ONNX Runtime does not agree with
    itself. So the pitch that goes in there is compared, and both get the same spectrum to go on from."""
    download, session = published
    model = download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    pitch, spectrum = "/decoder/decoder/Unsqueeze_output_0", "/decoder/decoder/generator/Concat_3_output_0"
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, (pitch, spectrum)))
    peer = session(model)
    del model.graph.output[-1]
    at = next(at for at, node in enumerate(model.graph.node) if spectrum in node.output)
    model.graph.node[at].output[0] = "own"
    fed = onnx.parser.parse_graph("""g () => () {
        zero = Constant<value_int=0>() one = Constant<value_int=1>() two = Constant<value_int=2>()
        shape = Shape(own) count = Gather(shape, two) all = Range(zero, count, one) fed = Gather<axis=2>(spectrum, all)
    }""").node
    fed[-1].output[0] = spectrum
    for node in reversed(fed):
        model.graph.node.insert(at + 1, node)
    model.graph.input.append(onnx.helper.make_tensor_value_info("spectrum", onnx.TensorProto.FLOAT, [1, 22, "frames"]))
    satura.compile(model, budget=0, strict=True).save(tmp_path / "plan")
    fast = satura.load(tmp_path / "plan")
    for length in (4, 9, 20, 33, 60):
        feeds = {"input_ids": np.pad(rng.integers(43, 69, (1, length)), ((0, 0), (1, 1))), "speed": np.float32([1])}
        feeds["style"] = rng.standard_normal((1, 256), np.float32) / 10
        *wanted, given = peer.run(None, feeds)
        for found, expected in zip(fast(feeds | {"spectrum": given}), wanted, strict=True):
            assert error(found, expected) < 1e-3
