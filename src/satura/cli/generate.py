"""`satura generate`: from the parsed arguments, it loads a model with `satura.llm` and prints what that generates."""

import os
import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from satura.errors import ModelError, OptionError
from satura.ir.dtypes import Array
from satura.llm.decoder import Decoder, positions
from satura.llm.loading import Model
from satura.llm.penalties import adjusted
from satura.llm.sampling import Sampler


def generate(given: Namespace) -> tuple[Any, str]:
    """Without --json the text is printed as it comes, and not returned."""
    if given.tokens is not None and given.tokens < 1:
        raise OptionError(f"--tokens must be 1 or more, not {given.tokens}")
    temperature = float(given.top_p is not None) if given.temperature is None else given.temperature
    sampler = Sampler(temperature, 1 if given.top_p is None else given.top_p, given.seed)
    text = None if given.explain and given.prompt is None else _prompt(given.prompt)
    model = Model(given.model, given.weights, given.device, given.budget)
    language = model.language
    prompt = [0] if text is None else language.prompt(text, given.raw)
    count = given.tokens or language.settings.tokens(len(prompt))
    compiled = model.compiled(len(prompt), positions(len(prompt), count, language.context))
    if given.explain:
        return {"explanation": compiled.contents.step.explanation}, compiled.contents.step.explanation
    if ignored := language.settings.unheeded(given.temperature, given.top_p):
        warnings.warn(f"these settings of the model are ignored: {', '.join(ignored)}", stacklevel=1)
    decoder, sequence, times = Decoder(compiled, language), list(prompt), [time.perf_counter()]

    def choose(logits: Array) -> int:
        return sampler(adjusted(logits, language.settings.honoured, sequence, len(prompt), count))

    def timed() -> Iterator[int]:
        for token in decoder.generate(prompt, count, choose):
            sequence.append(token)
            times.append(time.perf_counter())
            yield token
            if language.has_stopped(sequence):
                return

    written = ""
    try:
        for piece in language.stream(timed(), prompt):
            written += piece
            if not given.json:
                _show(piece)
        if not given.json:
            _show("\n")
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python would report it at the exit.
        return None, ""
    tokens = sequence[len(prompt) :]
    has_ended = tokens[-1] in language.ends or language.has_stopped(sequence)
    stop = "end" if has_ended else "tokens" if len(tokens) == count else "context"
    if stop == "context":
        print(f"satura: stopped, as the model's context of {language.context} tokens is full", file=sys.stderr)
    steps = times[1:] if len(tokens) > 1 else times
    return {
        "text": written,
        "token_ids": tokens,
        "tokens_per_second": (len(steps) - 1) / (steps[-1] - steps[0]),
        "prompt_tokens": len(prompt),
        "prompt_seconds": times[1] - times[0],
        "stop": stop,
        "weights": model.format,
    }, ""


def _prompt(text: str | None) -> str:
    if text is None and sys.stdin and not sys.stdin.isatty():
        text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    if not text:
        raise ModelError("the prompt is empty: give one with --prompt, or on standard input")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ModelError(f"the prompt is not UTF-8 text, from its character {error.start + 1} on") from None
    return text


def _show(text: str) -> None:
    """A terminal that cannot show a character gets a question mark."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
