"""Runs llama.cpp's programs on a model of the Llama architecture, for `decode.py` and `perplexity.py`."""

import json
import os
import subprocess
from pathlib import Path

from satura.targets.host import host


def add_arguments(parser, required):
    parser.add_argument("--llama", type=Path, required=required, help="the folder of llama.cpp's programs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--work", type=Path, default=Path("build/gguf"), help="where GGUF files are kept")


def converted(given, kind):
    """The path of the model as a GGUF file of this kind. Each is what llama-quantize makes by default."""
    given.work.mkdir(parents=True, exist_ok=True)
    path = given.work / f"{Path(given.model).name}.{kind}.gguf"
    if not path.exists() and kind == "F32":
        write_gguf(given.model, path)
    elif not path.exists():
        command = [given.llama / "llama-quantize", converted(given, "F32"), path, kind]
        subprocess.run(command, capture_output=True, check=True)
    return path


def rate(given, kind, prompt=0, tokens=0, depth=0, flash=1):
    """Tokens a second, of a prompt or of decoding, with `depth` tokens in the cache already."""
    flags = {"m": converted(given, kind), "p": prompt, "n": tokens, "d": depth, "t": host().cores}
    flags |= {"fa": flash, "r": 1, "o": "json"}
    words = [word for name, value in flags.items() for word in (f"-{name}", str(value))]
    words += ["--no-warmup"] if prompt else []  # That would read the whole prompt twice.
    # Linux may leave the threads of a new process on one core for seconds, which would be unfair to a short run.
    environment = os.environ | {"OMP_PROC_BIND": "true"}
    done = subprocess.run([given.llama / "llama-bench", *words], capture_output=True, check=True, env=environment)
    return json.loads(done.stdout)[0]["avg_ts"]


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
