"""Decoding speed, in turns with llama.cpp on the same model and cores, beside the memory bandwidth.

    python bench/decode.py --llama FOLDER [--model NAME] [--formats bf16 int8] [--rounds 7]

FOLDER has llama-bench and llama-quantize, built for this processor. The model must be of the Llama architecture.
Both sides start from one token and decode 128 more. Satura's time includes choosing each token, and llama.cpp's does
not. A shared machine drifts, so each ratio is taken within a round, and the table gives the medians.
"""

import argparse
import json
import statistics
import subprocess
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from shares import Shares

from satura.llm import sources
from satura.llm.decoder import Decoder
from satura.llm.loading import Model
from satura.llm.sampling import Sampler
from satura.runtime.cpu.roofs import bytes_per_second
from satura.search.measured.timing import median_time, time_in_turns
from satura.targets.host import host

TOKENS = 128
PEERS = {"f32": "F32", "bf16": "F16", "int8": "Q8_0", "int4": "Q4_0"}
BITS = {"f32": 32, "bf16": 16, "int8": 8.25, "int4": 4.5, "F32": 32, "F16": 16, "Q8_0": 8.5, "Q4_0": 4.5}


def write_gguf(name, path):
    import gguf
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, bpe = model.config, json.loads(AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str())["model"]
    if config.model_type != "llama":
        raise SystemExit(f"{name} is not of the Llama architecture")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    tokens = {number: token for token, number in bpe["vocab"].items()}
    writer.add_token_list([tokens.get(number, f"<{number}>") for number in range(config.vocab_size)])
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        array = parameter.detach().numpy()
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves of a head.
            array = array.reshape(-1, 2, config.head_dim // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight", ".bias")), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def numbers_in_a_step(config):
    """The weights that every step reads."""
    width, heads = config["hidden_size"], config["num_attention_heads"]
    head = config.get("head_dim") or width // heads
    layer = 2 * head * (heads + config["num_key_value_heads"]) + 3 * config["intermediate_size"]
    return width * (layer * config["num_hidden_layers"] + config["vocab_size"])


def satura_rate(decoder):
    choose = Sampler()
    logits = decoder.start([1], 1 + TOKENS)
    start = time.perf_counter()
    for _ in range(TOKENS):
        logits = decoder.advance(choose(logits))
    return TOKENS / (time.perf_counter() - start)


def with_barriers(decoder):
    """The same kernels, with a barrier after each."""
    contents = decoder.model.contents
    step = replace(contents.step, plan=replace(contents.step.plan, megakernel=False))
    return Decoder(replace(decoder.model, contents=replace(contents, step=step)), decoder.language)


def gain(decoder, rival):
    """How many times faster `decoder` is. The two take turns at each token."""
    for each in (decoder, rival):
        each.start([1], 1 + TOKENS)
    steps = [partial(median_time, partial(each.advance, 1), 0) for each in (decoder, rival)]
    ours, theirs = time_in_turns(steps, TOKENS // 2)
    return theirs / ours


def llama_rate(tools, path):
    flags = ["-m", path, "-p", "0", "-n", str(TOKENS), "-t", str(host().cores), "-fa", "1", "-r", "1", "-o", "json"]
    done = subprocess.run([tools / "llama-bench", *flags], capture_output=True, check=True)
    return json.loads(done.stdout)[0]["avg_ts"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--llama", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", choices=PEERS, default=["bf16", "int8"])
    parser.add_argument("--budget", type=float, help="seconds of measured search, if the model is not compiled yet")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--work", type=Path, default=Path("build/gguf"), help="where GGUF files are kept")
    given = parser.parse_args()

    source = sources.find(given.model)
    numbers = numbers_in_a_step(json.loads((source.folder / "config.json").read_bytes()))
    given.work.mkdir(parents=True, exist_ok=True)
    files = {peer: given.work / f"{Path(source.name).name}.{peer}.gguf" for peer in PEERS.values()}
    if not files["F32"].exists():
        write_gguf(source.name, files["F32"])
    shares = Shares()
    print(f"{source.name} on {host().cores} cores of {host().name}\n")
    print(
        "| weights | tokens/s | of bandwidth | llama.cpp | tokens/s | of bandwidth | speed-up | over barriers | GB/s |"
    )
    print("| --- " * 9 + "|")
    for format in given.formats:
        peer, model = PEERS[format], Model(given.model, format, budget=given.budget)
        if not files[peer].exists():
            command = [given.llama / "llama-quantize", "--pure", files["F32"], files[peer], peer]
            subprocess.run(command, capture_output=True, check=True)
        decoder = Decoder(model.compiled(1, 1 + TOKENS), model.language)
        apart = with_barriers(decoder)
        step_bytes = {name: numbers * BITS[name] / 8 for name in (format, peer)}
        size, rounds = min(step_bytes.values()), []
        for _ in range(given.rounds):
            before, ours, theirs = bytes_per_second(size), satura_rate(decoder), llama_rate(given.llama, files[peer])
            rounds.append((ours, theirs, (before + bytes_per_second(size)) / 2, gain(decoder, apart)))
        ours, theirs, bandwidth, gains = np.array(rounds).T
        cells = []
        for name, rates in ((format, ours), (peer, theirs)):
            share = statistics.median(rates * step_bytes[name] / bandwidth)
            cells += [name, f"{statistics.median(rates):.0f}", shares.text(name, share)]
        ratios = ours / theirs
        cells += [f"{statistics.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"]
        cells += [f"{statistics.median(gains):.2f}x", f"{statistics.median(bandwidth) / 1e9:.0f}"]
        print("|", " | ".join(cells), "|", flush=True)
    shares.check()


if __name__ == "__main__":
    main()
