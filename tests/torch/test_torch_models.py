"""Published checkpoints, whole and under `strict`, against eager PyTorch."""

import pytest
import torch
import transformers

from satura.compiler import pipeline

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_grad")]


def tokens(batch, length):
    return {"input_ids": torch.randint(1000, 20000, (batch, length))}


def padded(batch, length):
    return tokens(batch, length) | {
        "attention_mask": (torch.arange(length) < length - 2 * torch.arange(batch)[:, None])
    }


def prompt(batch, length):
    return tokens(batch, length) | {"use_cache": False}


def image():
    return {"pixel_values": torch.randn(1, 3, 224, 224)}


MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "openai-community/gpt2"
MODELS = {
    MINILM: ("AutoModel", lambda: tokens(1, 128)),
    "google-bert/bert-base-uncased": ("AutoModel", lambda: padded(2, 24)),
    GPT2: ("AutoModelForCausalLM", lambda: prompt(1, 64)),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", lambda: prompt(1, 32)),
    "microsoft/resnet-50": ("AutoModelForImageClassification", image),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", image),
    "openai/whisper-tiny": ("AutoModel", lambda: {"input_features": torch.randn(1, 80, 3000)}),
    "facebook/wav2vec2-base-960h": ("AutoModelForCTC", lambda: {"input_values": torch.randn(1, 16000)}),
}


def load(name):
    model = getattr(transformers, MODELS[name][0]).from_pretrained(name, dtype=torch.float32).eval()
    return model.encoder if "whisper" in name else model


def compiled(model, dynamic):
    options = {"budget": 0, "strict": True, "freeze": True}
    return torch.compile(model, backend="satura", fullgraph=True, dynamic=dynamic, options=options)


def agree(fast, model, inputs):
    got, want = fast(**inputs)[0], model(**inputs)[0]
    assert got.shape == want.shape
    assert (got - want).norm() <= 1e-4 * want.norm()


@pytest.mark.parametrize("name", MODELS)
def test_a_model_runs_whole(name):
    model = load(name)
    agree(compiled(model, dynamic=False), model, MODELS[name][1]())


@pytest.mark.parametrize(("name", "inputs"), [(MINILM, padded), (GPT2, prompt)])
def test_a_new_size_needs_no_search_and_no_compiler(name, inputs, monkeypatch):
    model = load(name)
    fast = compiled(model, dynamic=True)
    agree(fast, model, inputs(2, 64))
    monkeypatch.delattr(pipeline, "compile_graph")
    monkeypatch.setenv("CC", "false")
    for batch, length in [(3, 17), (2, 130), (5, 9)]:
        agree(fast, model, inputs(batch, length))
