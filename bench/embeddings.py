"""Compares MiniLM's sentence embeddings under a tolerance, and those of its published int8 file, with float32's.

python bench/embeddings.py [--tolerance 5e-2] [--budget 0]
"""

import argparse
import os
import re
from pydoc_data.topics import topics
from random import Random

import numpy as np
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

import satura

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
INPUTS = ("input_ids", "attention_mask", "token_type_ids")
COUNT, BATCH = 500, 10


def sentences():
    """Those of Python's language reference that have no code in them."""
    pieces = re.split(r"(?<=[.?]) (?=[A-Z])", re.sub(r"\s+", " ", " ".join(topics.values())))
    found = sorted({x for x in pieces if re.fullmatch("[A-Za-z ,;'\u2019\"()-]{40,220}\\.", x)})
    Random(0).shuffle(found)
    return found


def in_onnxruntime(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return lambda *arrays: session.run(None, dict(zip(INPUTS, arrays, strict=True)))[0]


def embeddings(run, batches):
    sums = np.concatenate([(run(*batch) * batch[1][..., None]).sum(1) for batch in batches])
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tolerance", type=float, default=5e-2)
    parser.add_argument("--budget", type=float, default=0)
    given, texts = parser.parse_args(), sentences()
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def encoded(texts):
        tokens = tokenizer(texts, padding="max_length", max_length=64, truncation=True, return_tensors="np")
        return [tokens[name].astype(np.int64) for name in INPUTS]

    wide, narrow = (hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{x}.onnx") for x in ("model", "model_quantized"))
    batches = [encoded(texts[at : at + BATCH]) for at in range(0, COUNT, BATCH)]
    fast = satura.compile(wide, *encoded(texts[COUNT : COUNT + 8]), tolerance=given.tolerance, budget=given.budget)
    exact = embeddings(in_onnxruntime(wide), batches)
    for name, run in (("Satura", fast), ("the int8 file", in_onnxruntime(narrow))):
        cosines = (embeddings(run, batches) * exact).sum(1)
        print(f"{name}: mean cosine {cosines.mean():.4f}, least {cosines.min():.4f}")


if __name__ == "__main__":
    main()
