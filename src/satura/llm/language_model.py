"""`satura.LanguageModel`, which `satura generate` and `satura chat` are layers over."""

import os
import threading
import warnings
from collections import deque
from collections.abc import Generator, Iterable
from importlib.util import find_spec
from typing import Any

from satura.errors import ModelError, UnsupportedError
from satura.llm.generation import Generating, Generation
from satura.llm.sampling import Choices
from satura.llm.text import Prompt

_MOST_ROWS = 16  # of a batch. By then the arithmetic takes longer than reading the weights, so more would gain little.


class LanguageModel:
    """A language model from Hugging Face, a folder or a GGUF file, compiled. docs/generate.md describes it.

    Calls from several threads take turns.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        weights: str | None = None,
        device: str = "cpu",
        budget: float | None = None,
        *,
        cache: str | None = None,
        lazy: bool = False,
    ) -> None:
        """It is compiled now, or if it is `lazy`, when it is first used."""
        if not (find_spec("tokenizers") and find_spec("huggingface_hub")):
            raise UnsupportedError("generating text needs transformers: install Satura with its extra `llm`")
        from satura.llm.decoder import Decoder
        from satura.llm.loading import Model

        self._model = Model(os.fspath(name), weights, device, budget, cache)
        self._decoder, self._lock = Decoder(self._model), threading.Lock()
        self._owner: Generating | None = None  # whose sequence the decoder holds
        self._warned: set[str] = set()
        if not lazy:
            self.compile()

    def compile(self) -> None:
        """Fetch or make the plans. A GPU's depend on the prompt's length, so they wait for that."""
        with self._lock:
            if not self._model.device.gpu:
                self._owner = None
                self._decoder.prepare(1, 1)

    @property
    def weights(self) -> str:
        """The format of the weights."""
        return self._model.format

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return self._model.language.context

    def generate(self, prompt: Prompt, tokens: int | None = None, **options: Any) -> Generation:
        """The answer to a text, or to a list of messages that each have a `role` and a `content`.

        The options are `system`, `raw`, `stop`, `temperature`, `top_p`, `top_k`, `min_p`, `repetition_penalty`, `seed`.
        """
        [answer] = self.generate_all([prompt], tokens, **options)
        return answer

    def stream(self, prompt: Prompt, tokens: int | None = None, **options: Any) -> Generator[str, None, Generation]:
        """As `generate`, but it yields the text in pieces as they come. The answer is the generator's return value."""
        [run] = self._runs([prompt], tokens, options)
        return self._pieces(run)

    def generate_all(self, prompts: Iterable[Prompt], tokens: int | None = None, **options: Any) -> list[Generation]:
        """As `generate` for each prompt, but as a batch: each pass over the weights gives a token of every answer."""
        if isinstance(prompts, str):
            raise ModelError("generate_all takes a list of prompts; for a single one there is generate")
        runs = self._runs(prompts, tokens, options)
        if len(runs) > 1 and not self._model.device.gpu:
            with self._lock:
                self._together(runs)
        for run in runs:
            deque(self._pieces(run), 0)
        return [run.result(self.weights) for run in runs]

    def explain(self) -> str:
        """The plan of a decode step."""
        with self._lock:
            self._owner = None
            self._decoder.prepare(1, 1)
            return self._decoder.phase("step").explanation

    def _runs(self, prompts: Iterable[Prompt], tokens: int | None, options: dict[str, Any]) -> list[Generating]:
        """All prompts are checked before any is read."""
        choices, language = Choices.parse(options | {"tokens": tokens}), self._model.language
        runs = [Generating(language, prompt, choices) for prompt in prompts]
        ignored = language.settings.unheeded(
            choices.temperature, choices.top_p, top_k=choices.top_k, min_p=choices.min_p
        )
        if not self._warned.issuperset(ignored):
            self._warned.update(ignored)
            warnings.warn(f"these settings of the model are ignored: {', '.join(ignored)}", stacklevel=3)
        return runs

    def _pieces(self, run: Generating) -> Generator[str, None, Generation]:
        while not run.stop:
            with self._lock:
                # Another answer may have used the decoder since this one's last token.
                owner, self._owner = self._owner, None
                if owner is run:
                    piece = run.add(self._decoder.advance(run.sequence[-1]))
                else:
                    self._decoder.prepare(len(run.sequence), run.capacity)
                    piece = self._start(run, 0)
                self._owner = run
            if piece:
                yield piece
        return run.result(self.weights)

    def _start(self, run: Generating, row: int) -> str:
        is_new = len(run.sequence) == run.prompt_length
        if is_new:
            run.begin()
        logits, cached = self._decoder.start(run.sequence, row)
        run.cached = cached if is_new else run.cached
        return run.add(logits)

    def _together(self, runs: list[Generating]) -> None:
        """The live answers fill the first rows. When one ends, the last takes its row, and a waiting prompt joins."""
        decoder, rows, self._owner = self._decoder, min(len(runs), _MOST_ROWS), None
        decoder.prepare(max(x.prompt_length for x in runs), max(x.capacity for x in runs), rows)
        waiting, live = deque(runs), list[Generating]()
        while waiting or live:
            while waiting and len(live) < rows:
                self._start(run := waiting.popleft(), len(live))
                live += [] if run.stop else [run]
            for run, logits in zip(
                live, decoder.advance_all([x.sequence[-1] for x in live]) if live else (), strict=True
            ):
                run.add(logits)
            for row in reversed([row for row, run in enumerate(live) if run.stop]):
                if (last := live.pop()) and row < len(live):
                    decoder.memory.take(row, decoder.memory, len(live))
                    live[row] = last
