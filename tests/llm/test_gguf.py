"""GGUF files, against transformers reading the same files."""

import gguf
import numpy as np
import pytest
import torch
import transformers
from tokenizers import pre_tokenizers

import satura
from satura.errors import ModelError
from satura.llm import model_cache
from satura.llm.decoder import Decoder
from satura.llm.loading import Model

pytestmark = pytest.mark.slow

Type = gguf.GGMLQuantizationType
WIDTH, TOKENS = 256, 258


def write(path, kinds, architecture="llama", rope=None):
    """One layer, whose matrices take the kinds in turn. The package cannot make the K types, so those are noise."""
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    writer.add_name("tiny")
    writer.add_context_length(96)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "<end>"])
    writer.add_token_types([1] * (TOKENS - 1) + [3])
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(TOKENS - 1)
    writer.add_eos_token_id(TOKENS - 1)
    writer.add_chat_template("{% for x in messages %}{{ x.content }}<end>{% endfor %}")
    rows = {"attn_q": WIDTH, "attn_k": WIDTH // 2, "attn_v": WIDTH // 2, "attn_output": WIDTH}
    rows |= dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), WIDTH)
    for at, (name, count) in enumerate([("token_embd", TOKENS), *((f"blk.0.{x}", n) for x, n in rows.items())]):
        kind = Type[kinds[at % len(kinds)]]
        if kind.name.endswith("_K"):
            data = random.integers(256, size=(count, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
            data[:, {"Q6_K": slice(208, 210)}.get(kind.name, slice(4))].view(np.float16)[:] = (
                [2e-5] if kind is Type.Q6_K else [1e-4, 8e-4]
            )
        else:
            data = gguf.quantize(random.standard_normal((count, WIDTH), np.float32) / 16, kind)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", random.uniform(0.5, 1.5, WIDTH).astype(np.float32))
    if rope is not None:
        writer.add_tensor("rope_freqs.weight", rope)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)


def relative_error(path, model, **options):
    tokens = np.random.default_rng(0).integers(TOKENS, size=40).tolist()
    with torch.no_grad():
        wanted = model(torch.tensor([tokens])).logits[0, 20:].numpy()
    decoder = Decoder(Model(str(path), budget=0, **options))
    decoder.prepare(21, 40)
    found = np.array([decoder.start(tokens[:21])[0], *map(decoder.advance, tokens[21:])])
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("kinds", "error"),
    [(["F16", "BF16", "F32"], 1e-4), (["Q8_0", "Q4_0"], 0.03), (["Q6_K", "Q4_K", "Q5_0"], 0.03)],
    ids=str,
)
def test_a_file_gives_the_logits_of_transformers_and_stays_packed(kinds, error, tmp_path):
    path = tmp_path / "a model.gguf"
    assert relative_error(path, write(path, kinds), cache="f32") < error
    [weights] = model_cache._folder().glob("*.zip")
    assert weights.stat().st_size < 1.1 * path.stat().st_size
    answer = satura.LanguageModel(tmp_path, cache="f32").generate("abc", 3)
    assert (answer.prompt_tokens, answer.weights) == (3, "gguf")


def test_a_file_may_be_unpacked_and_its_rotary_factors_count(tmp_path):
    factors = np.linspace(1, 8, 32, dtype=np.float32)
    model = write(tmp_path / "m.gguf", ["Q4_0"], rope=factors)
    model.model.rotary_emb.inv_freq /= torch.tensor(factors)
    assert relative_error(tmp_path / "m.gguf", model, format="f32") < 1e-4


def test_a_file_that_was_cut_short_is_named(tmp_path):
    write(path := tmp_path / "m.gguf", ["Q8_0"])
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(ModelError, match=r"cannot read the .* of .*m\.gguf"):
        satura.LanguageModel(path, budget=0)
