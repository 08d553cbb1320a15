"""`satura demo`: it prints the times of textbook attention beside NumPy, and of a model beside eager PyTorch."""

import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from satura.api import compile
from satura.errors import SaturaError
from satura.search.measured.timing import median_time, time_in_turns

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_TEXT = "Satura lowers a model to twelve primitives, and searches the equal programs for the fastest. " * 12
_TURNS, _TURN_SECONDS = 5, 0.4
_LARGEST_ERROR = 1e-4


def run_demo(budget: float) -> None:
    _attention(budget)
    if find_spec("torch") and find_spec("transformers"):
        _published_model(budget)
    else:
        print(f"\nWith PyTorch and transformers (the extra `llm`), the demo also compiles {_MODEL}.")


def _attention(budget: float) -> None:
    print("Attention as a textbook has it, softmax(q @ k.T / 8) @ v, on 4 heads of 2,048 tokens.", flush=True)
    q, k, v = np.random.default_rng(0).standard_normal((3, 4, 2048, 64), np.float32)

    def in_numpy() -> Any:
        scores = q @ k.mT / 8
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v

    start = time.perf_counter()
    fast = compile(lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v, q, k, v, budget=budget)
    print(f"Compiled in {time.perf_counter() - start:.1f} s. No rule knows attention; the search found this:\n")
    print(fast.explain(), end="\n\n")
    _compare("NumPy", in_numpy, lambda: fast(q, k, v))


def _published_model(budget: float) -> None:
    import torch
    import transformers

    print(f"\n{_MODEL} on 128 tokens, through torch.compile.", flush=True)
    try:
        model = transformers.AutoModel.from_pretrained(_MODEL, dtype=torch.float32).eval()
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(_MODEL)
    except OSError as error:
        raise SaturaError(f"cannot load {_MODEL} from Hugging Face: {error}") from error
    tokens = tokenizer(_TEXT, max_length=128, truncation=True, return_tensors="pt").input_ids
    with torch.no_grad():
        start = time.perf_counter()
        options: dict[str, Any] = {"freeze": True, "strict": True, "budget": budget}
        fast = torch.compile(model, backend="satura", options=options)
        fast(tokens)
        print(f"Compiled with no fallback in {time.perf_counter() - start:.1f} s.")
        _compare("eager PyTorch", lambda: model(tokens).last_hidden_state, lambda: fast(tokens).last_hidden_state)


def _compare(peer: str, theirs: Callable[[], Any], ours: Callable[[], Any]) -> None:
    expected = np.asarray(theirs())
    error = np.linalg.norm(np.asarray(ours()) - expected) / np.linalg.norm(expected)
    if not error < _LARGEST_ERROR:
        raise SaturaError(f"the result differs from that of {peer} by {error:.1e}")
    slow, fast = time_in_turns([partial(median_time, call, _TURN_SECONDS) for call in (theirs, ours)], _TURNS)
    print(f"{peer} {slow * 1e3:.1f} ms, Satura {fast * 1e3:.1f} ms: {slow / fast:.2f}x, relative error {error:.1e}")
