"""`satura generate` on published models, on other architectures, and on emulated GPUs."""

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from test_quantised import unpacked
from tiny_models import END, generated, greedy

from satura.composite import quantised
from satura.errors import UnsupportedError
from satura.llm import tracing
from satura.llm.decoder import Decoder
from satura.llm.graphs import Graphs
from satura.llm.loading import Model

pytestmark = pytest.mark.slow

PROMPTS = [
    "Hi",
    "What is the capital of France?",
    "Übersetze bitte: 東京は日本の首都です。🙂 Ça va?",
    " ".join(f"On day {day} the keeper counted {day * 7 % 23} boats in the harbour." for day in range(50)),
]


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_published_models_give_the_tokens_of_transformers(name, capsys):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for prompt in PROMPTS:
        ways = [(["--raw"], tokenizer.encode(prompt))]
        if tokenizer.chat_template:
            turn = [{"role": "user", "content": prompt}]
            ways.append(([], tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]))
        for flags, tokens in ways:
            wanted = greedy(model, tokens, 48)
            found = generated(capsys, name, prompt, "--weights", "f32", "--tokens", 48, *flags)
            assert found["token_ids"] == wanted
            assert found["text"] == tokenizer.decode(wanted, skip_special_tokens=True)


def relative_error(folder, model, **options):
    """Of the logits after a prompt, and after each later token up to the context."""
    tokens = np.random.default_rng(0).integers(END, size=96).tolist()
    with torch.no_grad():
        wanted = model(torch.tensor([tokens])).logits[0, 20:].numpy()
    loaded = Model(str(folder), budget=0, **options)
    decoder = Decoder(loaded.compiled(21, 96), loaded.language)
    found = np.array([decoder.start(tokens[:21], 96), *map(decoder.advance, tokens[21:])])
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


ARCHITECTURES = {
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "gemma": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "sliding_window": 8},
    "gemma3_text": {"head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "phi": {},
    "phi3": {},
    "gpt_neox": {},
    "mistral": {"sliding_window": 8},
    "olmo2": {},
    "gpt2": {},
    "gptj": {"rotary_dim": 8},
    "bloom": {},
    "falcon": {},
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_other_architectures_give_the_logits_of_transformers(kind, tmp_path):
    assert relative_error(tmp_path, tiny_models.save(tmp_path, kind, **ARCHITECTURES[kind])) < 1e-4


def test_a_step_that_writes_to_no_tensor_needs_no_second_trace(tmp_path, monkeypatch):
    model = tiny_models.save(tmp_path, "llama", num_hidden_layers=1)
    with monkeypatch.context() as patch:
        patch.delattr(torch.export.ExportedProgram, "run_decompositions")
        once = tracing.export(model, 96)
    twice = once.run_decompositions({})
    assert Graphs(once, 96).step(None) == Graphs(twice, 96).step(None)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("bert", {}, "it is an encoder"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of the kind 'conv'"),
        ("mixtral", {"num_local_experts": 4}, "cannot compile"),
        ("opt", {"ffn_dim": 128, "word_embed_proj_dim": 64}, "cannot be traced"),
    ],
)
def test_the_rest_are_refused(kind, changes, reason, tmp_path):
    tiny_models.save(tmp_path, kind, **changes)
    with pytest.raises(UnsupportedError, match=f"unsupported architecture '{kind}': .*{reason}"):
        Model(str(tmp_path), budget=0).compiled(1, 1)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("format", ["bf16", "int8", "int4"])
def test_small_weights_give_the_logits_of_transformers_on_the_unpacked_weights(kind, format, tmp_path):
    model = tiny_models.save(tmp_path, kind, tie_word_embeddings=True)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            along = 0 if ".c_" in name else 1  # GPT-2 stores its layers transposed, and only looks up positions.
            code = quantised.encode(weight.detach().numpy(), "bf16" if ".wpe." in name else format, along)
            weight.data = torch.from_numpy(unpacked(code).astype(np.float32))
    assert relative_error(tmp_path, model, format=format) < 1e-4


@pytest.mark.parametrize(("device", "format"), [("cuda:emulated", "f32"), ("metal:emulated", "int8")])
def test_emulated_gpus_give_the_logits_of_transformers(device, format, tmp_path):
    model = tiny_models.save(tmp_path, "llama", num_hidden_layers=1)
    assert relative_error(tmp_path, model, device=device, format=format) < (1e-4 if format == "f32" else 0.06)
