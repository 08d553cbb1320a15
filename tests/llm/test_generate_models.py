"""`satura generate` on published models, on other architectures, and on emulated GPUs."""

import re
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from tiny_models import END, generated, greedy

import satura
from satura.errors import UnsupportedError
from satura.llm import tracing
from satura.llm.compiled import Task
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


def test_the_example_in_the_docs_gives_the_answers_of_transformers():
    page, names = (Path(__file__).parents[2] / "docs/generate.md").read_text(encoding="utf-8"), {}
    exec(*re.findall(r"```python\n(.*?)```", page, re.DOTALL), names)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def wanted(messages):
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        return tokenizer.decode(greedy(model, tokens, 20), skip_special_tokens=True)

    chat, messages = names["model"], names["messages"]
    assert (names["first"].text, names["second"]) == (wanted(messages[:1]), wanted(messages))
    assert names["answers"][1].text == wanted([{"role": "user", "content": "Name a river."}]).partition(".")[0]
    first = chat.generate(messages[:1], 20)
    assert chat.generate(messages, 20).cached_tokens == first.prompt_tokens + len(first.token_ids) - 1


def distance(found, wanted):
    return np.linalg.norm(np.array(found) - wanted) / np.linalg.norm(wanted)


def full_pass(model, length):
    tokens = np.random.default_rng(0).integers(END, size=length).tolist()
    with torch.no_grad():
        return tokens, model(torch.tensor([tokens])).logits[0].numpy()


def relative_error(folder, model, **options):
    """Of the logits after a prompt, after each later token up to the context, and after going back to other tokens."""
    tokens, wanted = full_pass(model, 96)
    decoder = Decoder(Model(str(folder), budget=0, **options))
    decoder.prepare(30, 96)
    found = [decoder.start(tokens[:21])[0], *map(decoder.advance, tokens[21:])]
    decoder.start([*tokens[:25], 1, 2])
    return distance([*found, decoder.start(tokens[:30])[0]], wanted[[*range(20, 96), 29]])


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
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 16,
        "sliding_window": 8,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    },
    "mamba": {},
    "falcon_mamba": {},
    "mamba2": {"num_heads": 8, "head_dim": 16, "n_groups": 2, "state_size": 16, "chunk_size": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "jamba": {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 16,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_other_architectures_give_the_logits_of_transformers(kind, tmp_path):
    assert relative_error(tmp_path, tiny_models.save(tmp_path, kind, **ARCHITECTURES[kind])) < 1e-4


def test_a_step_that_writes_to_no_tensor_needs_no_second_trace(tmp_path, monkeypatch):
    model = tiny_models.save(tmp_path, "llama", num_hidden_layers=1)
    with monkeypatch.context() as patch:
        patch.delattr(torch.export.ExportedProgram, "run_decompositions")
        once = tracing.export(model, 96)
    twice = once._replace(program=once.program.run_decompositions({}))
    assert Graphs(once, 96).lowered(Task("step", "f32")) == Graphs(twice, 96).lowered(Task("step", "f32"))


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("bert", {}, "it is an encoder"),
        ("opt", {"ffn_dim": 128, "word_embed_proj_dim": 64}, "cannot be traced"),
    ],
)
def test_the_rest_are_refused(kind, changes, reason, tmp_path):
    tiny_models.save(tmp_path, kind, **changes)
    with pytest.raises(UnsupportedError, match=f"unsupported architecture '{kind}': .*{reason}"):
        satura.LanguageModel(tmp_path, budget=0)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize(("format", "error"), [("bf16", 1e-4), ("int8", 0.02), ("int4", 0.1)])
def test_small_weights_stay_close(kind, format, error, tmp_path):
    changes = {"num_local_experts": 2} if kind == "mixtral" else {}  # Both are always chosen, so no choice can flip.
    model = tiny_models.save(tmp_path, kind, tie_word_embeddings=True, initializer_range=0.05, **changes)
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert relative_error(tmp_path, model, format=format) < error


def test_a_wide_model_gets_four_bits_and_one_matrix_for_each_factor(tmp_path):
    changes = {"hidden_size": 1024, "head_dim": 32, "num_hidden_layers": 1, "initializer_range": 0.02}
    assert relative_error(tmp_path, tiny_models.save(tmp_path, "llama", **changes), format="int4") < 0.2
    table = Model(str(tmp_path), "int4").weights(Task("step", "f16")).table
    coded = {x.parts[0]: sum(x.planes) for x in table.values() if x.planes and x.has_columns}
    assert sorted(coded.values()) == [4, 4, 4, 4, 6]


@pytest.mark.parametrize(("cache", "error"), [("f16", 2e-3), ("bf16", 2e-2)])
def test_a_narrow_cache_stays_close(cache, error, tmp_path):
    assert 1e-5 < relative_error(tmp_path, tiny_models.save(tmp_path, "llama"), cache=cache) < error


@pytest.mark.parametrize("kind", ["gemma2", "mixtral", "jamba"])
def test_a_batch_of_long_sequences_gives_the_logits_of_transformers(kind, tmp_path):
    """The prompts go in chunks, and a window's memory is far shorter than they are."""
    tokens, wanted = full_pass(
        tiny_models.save(tmp_path, kind, max_position_embeddings=1024, **ARCHITECTURES[kind]), 900
    )
    decoder, starts = Decoder(Model(str(tmp_path), budget=0)), (700, 3, 300)
    decoder.prepare(700, 900, len(starts))
    found = [[decoder.start(tokens[:start], row)[0] for row, start in enumerate(starts)]]
    found += [decoder.advance_all([tokens[start + at] for start in starts]) for at in range(200)]
    assert distance(found, wanted[np.add.outer(range(-1, 200), starts)]) < 1e-4
    for length in (890, 600):
        assert distance(decoder.start(tokens[:length])[0], wanted[length - 1]) < 1e-4
    if kind == "gemma2":
        assert min(x.size for x in decoder.memory.tensors) < 0.4 * max(x.size for x in decoder.memory.tensors)


def test_a_recurrent_model_keeps_its_state_for_the_next_turn(tmp_path):
    model = tiny_models.save(tmp_path, "mamba")
    chat = satura.LanguageModel(tmp_path, budget=0)
    chat.generate("the first turn", 5, raw=True)
    answer = chat.generate("the first turn, and more", 5, raw=True)
    assert answer.token_ids == greedy(model, tiny_models.byte_tokenizer().encode("the first turn, and more"), 5)
    assert answer.cached_tokens >= len("the first turn") - 1


LONGROPE = {"short_factor": [1 + n / 50 for n in range(8)], "long_factor": [1.0 + n for n in range(8)]}


@pytest.mark.parametrize(
    ("kind", "rope", "changes"),
    [
        ("llama", {"rope_type": "dynamic", "factor": 4.0}, {}),
        ("llama", {"rope_type": "linear", "factor": 4.0}, {}),
        ("llama", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 96}, {}),
        (
            "llama",
            {"rope_type": "longrope", "original_max_position_embeddings": 96, **LONGROPE},
            {"max_position_embeddings": 384},
        ),
        (
            "phi3",
            {"rope_type": "longrope", **LONGROPE},
            {"max_position_embeddings": 384, "original_max_position_embeddings": 96},
        ),
    ],
    ids=["dynamic", "linear", "yarn", "longrope", "phi3"],
)
def test_a_rotary_scaling_gives_the_tokens_of_transformers_in_its_longer_context(kind, rope, changes, tmp_path):
    tiny_models.save(tmp_path, kind, rope_parameters=rope | {"rope_theta": 1e4}, eos_token_id=None, **changes)
    chat, text = satura.LanguageModel(tmp_path, budget=0), PROMPTS[-1]
    assert chat.context == 384
    for length in (40, 85, 350, 120, 50):  # Short, across the switch, in two chunks, and back.
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)  # A used one remembers its longest length.
        tokens = tiny_models.byte_tokenizer().encode(text[:length])
        assert chat.generate(text[:length], 24, raw=True).token_ids == greedy(model, tokens, 24), length


@pytest.mark.parametrize(("device", "format"), [("cuda:emulated", "f32"), ("metal:emulated", "int8")])
def test_emulated_gpus_give_the_logits_of_transformers(device, format, tmp_path):
    model = tiny_models.save(tmp_path, "llama", num_hidden_layers=1)
    assert relative_error(tmp_path, model, device=device, format=format) < (1e-4 if format == "f32" else 0.06)
