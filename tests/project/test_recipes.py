"""The recipes of the manual compile as often as they say, and give eager PyTorch's results."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import satura
from satura.compiler import pipeline

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8")
SENTENCES, TEXT, SPEECH, LORA = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:Satura cannot")]


@pytest.fixture
def compilations(monkeypatch):
    torch.compiler.reset()
    graphs, compile_graph = [], pipeline.compile_graph
    monkeypatch.setattr(pipeline, "compile_graph", lambda *args: graphs.append(args[0]) or compile_graph(*args))
    return graphs


def run(recipe):
    torch.manual_seed(0)
    exec(recipe, names := {})
    return names


def eagerly(function, *inputs, **named):
    with torch.compiler.set_stance("force_eager"):
        return function(*inputs, **named)


def test_sentences_of_any_number_and_length_take_one_compilation(compilations):
    pytest.importorskip("sentence_transformers")
    model = run(SENTENCES)["model"]
    many = [" ".join(["word", "after"] * (1 + number % 23)) for number in range(65)]  # The last batch has one.
    for texts in (many, ["a b"] * 4, [""], ["long " * 400] * 2):
        np.testing.assert_allclose(model.encode(texts), eagerly(model.encode, texts), atol=1e-5)
    assert len(compilations) == 1


def test_prompts_of_any_length_take_one_compilation(compilations):
    names = run(TEXT)
    model, tokenizer = names["model"], names["tokenizer"]
    assert "Paris" in tokenizer.decode(names["tokens"][0])
    for text, count in (("Hi", 20), ("Once upon a time, in a land far away, there", 5)):
        inputs = {**tokenizer(text, return_tensors="pt"), "max_new_tokens": count}
        assert model.generate(**inputs).equal(eagerly(model.generate, **inputs))

    profile = satura.profile(model.generate, **inputs, seconds=0)
    assert {"lm_head", "model.layers.29.mlp.down_proj"} <= {name for x in profile.kernels for name in x.layers}
    assert ({x.calls for x in profile.kernels}, profile.original.relative_error) == ({4}, 0)
    assert len(compilations) == 1


def test_speech_takes_one_compilation_for_each_half(compilations):
    model = run(SPEECH)["model"]
    inputs = {"input_features": torch.randn(1, 80, 3000) / 4, "language": "en", "max_new_tokens": 20}
    assert model.generate(**inputs).equal(eagerly(model.generate, **inputs))
    assert len(compilations) == 2


def test_fine_tuning_takes_one_compilation_for_each_pass(compilations):
    pytest.importorskip("peft")
    names = run(LORA)
    assert len(compilations) == 2
    np.testing.assert_allclose(names["losses"], eagerly(run, LORA)["losses"], rtol=1e-3)
