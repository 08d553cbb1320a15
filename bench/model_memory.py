"""The most memory that compiling and running a large language model takes, beside the size of its file.

    python bench/model_memory.py [--weights bf16] [--layers 28] [--work build/large]

The model has the shape of Qwen2.5-1.5B and random bfloat16 weights. The memory is the peak resident size of a fresh
`satura generate`, which counts the pages of the mapped file too.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SHAPE = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}


def write(folder, layers):
    import torch
    import transformers
    from safetensors.torch import save_file

    config = transformers.Qwen2Config(num_hidden_layers=layers, tie_word_embeddings=True, dtype="bfloat16", **SHAPE)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    noise = (torch.randn(1 << 20 | 1) / 50).bfloat16()
    shapes = {name: x.shape for name, x in model.named_parameters()}
    tensors = {name: noise.repeat(x.numel() // len(noise) + 1)[: x.numel()].view(x) for name, x in shapes.items()}
    config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--weights", default="bf16")
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--work", type=Path, default=Path("build/large"), help="where the model is kept")
    parser.add_argument("--write", action="store_true", help="only write the model")
    given = parser.parse_args()
    folder = given.work / f"{given.layers}-layers"
    if given.write:
        return write(folder, given.layers)
    if not (file := folder / "model.safetensors").exists():
        # In a process of its own, since a child starts with its parent's peak.
        subprocess.run([sys.executable, *sys.argv, "--write"], check=True)
    flags = ["--prompt", "Hello", "--tokens", "8", "--weights", given.weights, "--budget", "0", "--json"]
    with tempfile.TemporaryDirectory(dir=given.work) as cache:
        start, environment = time.monotonic(), os.environ | {"SATURA_CACHE": cache}
        _, status, usage = os.wait4(subprocess.Popen(["satura", "generate", folder, *flags], env=environment).pid, 0)
    peak, size = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), file.stat().st_size
    print(
        f"file {size / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB: {peak / size:.2f}x, in {time.monotonic() - start:.0f} s"
    )
    return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    sys.exit(main())
