"""`satura generate`: it hands the parsed arguments to a `LanguageModel`, and prints what that generates."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Generator
from dataclasses import asdict, fields
from typing import Any

from satura.errors import ModelError, OptionError
from satura.llm.generation import Generation
from satura.llm.language_model import LanguageModel
from satura.llm.sampling import Choices


def generate(given: Namespace) -> tuple[Any, str]:
    """Without --json the text is printed as it comes, and not returned."""
    options = options_of(given)
    prompt = "" if given.explain else _prompt(given.prompt)
    model = model_of(given)
    if given.explain:
        return {"explanation": (explanation := model.explain())}, explanation
    try:
        answer = model.generate(prompt, **options) if given.json else _shown(model.stream(prompt, **options))
    except BrokenPipeError:
        drop_output()
        return None, ""
    if answer.stop == "context":
        print(f"satura: stopped, as the model's context of {model.context} tokens is full", file=sys.stderr)
    return asdict(answer), ""


def options_of(given: Namespace) -> dict[str, Any]:
    """Those of a generation, checked before the model is looked for."""
    options = {x.name: getattr(given, x.name) for x in fields(Choices) if hasattr(given, x.name)}
    try:
        Choices(**options)
    except OptionError as error:
        raise OptionError(re.sub(r"^\w+", lambda name: f"--{name[0].replace('_', '-')}", str(error))) from None
    return options


def model_of(given: Namespace) -> LanguageModel:
    """It is lazy, so that a bad prompt is refused before the weights are fetched."""
    return LanguageModel(given.model, given.weights, given.device, given.budget, cache=given.cache, lazy=True)


def show(text: str) -> None:
    """A terminal that cannot show a character gets a question mark."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def drop_output() -> None:
    """The reader, such as `head`, has had enough. Without this, Python would report that at the exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _shown(pieces: Generator[str, None, Generation]) -> Generation:
    while True:
        try:
            show(next(pieces))
        except StopIteration as end:
            show("\n")
            return end.value  # type: ignore[no-any-return]


def _prompt(text: str | None) -> str:
    if text is None and sys.stdin and not sys.stdin.isatty():
        text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    if not text:
        raise ModelError("the prompt is empty: give one with --prompt, or on standard input")
    return text
