"""`satura chat`: each line of standard input is a user's turn, and a `LanguageModel` answers it."""

import json
import signal
import sys
from argparse import Namespace
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from satura.cli.generate import drop_output, model_of, options_of, show
from satura.errors import ModelError
from satura.llm.generation import Generation
from satura.llm.language_model import LanguageModel
from satura.llm.text import TooLongError

Messages = list[dict[str, str]]


def chat(given: Namespace) -> tuple[Any, str]:
    """With --json each answer is one object on a line of its own, so nothing is left to print at the end."""
    options, as_json, given.json = options_of(given), given.json, False
    model, history = model_of(given), Messages()
    # A first turn that is never answered finds out whether the model can chat, before it is compiled.
    model.stream([{"role": "user", "content": "?"}], **options)
    model.compile()
    try:
        for line in _lines():
            messages = [*history, {"role": "user", "content": line}]
            try:
                text = _answer(_fitted(model, messages, options), as_json)
            except ModelError as error:  # The history is as it was, so the chat can go on.
                print(f"satura: {error}", file=sys.stderr)
            else:
                history = [*messages, {"role": "assistant", "content": text}]
    except BrokenPipeError:
        drop_output()
    return None, ""


def _lines() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # Once it is imported, `input` lets a line be edited.
        print("satura: Ctrl-C ends an answer, and Ctrl-D the chat", file=sys.stderr)
    with suppress(AttributeError):  # Bytes that are no text are then refused by name, with the rest of the chat kept.
        sys.stdin.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    while True:
        try:
            line = input("> " * is_terminal).removeprefix("\N{BYTE ORDER MARK}").removesuffix("\r")
        except EOFError:
            show("\n" * is_terminal)
            return
        except KeyboardInterrupt:
            print("\nsatura: Ctrl-D ends the chat", file=sys.stderr)
        else:
            yield from [line] if line.strip() else []


def _fitted(model: LanguageModel, messages: Messages, options: dict[str, Any]) -> Generator[str, None, Generation]:
    """The answer's stream. If the messages do not fit the context, the older half of them is removed until they do."""
    while True:
        try:
            return model.stream(messages, **options)
        except TooLongError:
            if len(messages) == 1:
                raise
            del messages[: (len(messages) + 1) // 4 * 2]
            print("satura: the context is full, so the model forgets the earliest turns", file=sys.stderr)


def _answer(pieces: Generator[str, None, Generation], as_json: bool) -> str:
    """Ctrl-C ends it between two tokens, which keeps the cache whole. A second Ctrl-C ends it at once."""
    text, interrupts, fields = "", list[int](), dict[str, Any]()

    def interrupted(number: int, _: Any) -> None:
        interrupts.append(number)
        if len(interrupts) > 1 or not text:
            raise KeyboardInterrupt

    usual = signal.signal(signal.SIGINT, interrupted)
    try:
        while not interrupts:
            text += (piece := next(pieces))
            show("" if as_json else piece)
    except StopIteration as end:
        fields = asdict(end.value)
    except KeyboardInterrupt:
        pass
    finally:
        signal.signal(signal.SIGINT, usual)
    with suppress(KeyboardInterrupt):
        show(f"{json.dumps(fields or {'text': text, 'stop': 'interrupt'})}\n" if as_json else "\n")
    return text
