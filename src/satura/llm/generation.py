"""One prompt on its way to an answer: it chooses each token from the logits, and says when to stop."""

import time
from dataclasses import dataclass, replace

from satura.ir.dtypes import Array
from satura.llm.penalties import adjusted
from satura.llm.sampling import Choices
from satura.llm.settings import Honoured
from satura.llm.text import GrowingText, Language, Prompt


@dataclass(frozen=True)
class Generation:
    """An answer. See docs/generate.md for what each field means."""

    text: str
    token_ids: list[int]
    tokens_per_second: float
    prompt_tokens: int
    prompt_seconds: float
    stop: str
    weights: str
    cached_tokens: int

    def __str__(self) -> str:
        return self.text


class Generating:
    def __init__(self, language: Language, prompt: Prompt, choices: Choices) -> None:
        self.sequence = language.prompt(prompt, choices.raw, choices.system)
        self.prompt_length, self.cached, self.stop = len(self.sequence), 0, ""
        self._language, self._sampler, self._settings = language, choices.sampler(), language.settings.honoured
        if choices.repetition_penalty is not None:
            self._settings = replace(self._settings, repetition_penalty=choices.repetition_penalty)
        self._is_plain = replace(self._settings, eos_token_id=()) == Honoured()
        self._count = choices.tokens or language.settings.tokens(self.prompt_length)
        # The model never reads the last token.
        self.capacity = min(self.prompt_length + self._count - 1, language.context)
        self._text, self._pieces = GrowingText(language, self.sequence, choices.stops), list[str]()
        self._times = [time.perf_counter()]

    def begin(self) -> None:
        """The prompt's time counts from here."""
        self._times[0] = time.perf_counter()

    def add(self, logits: Array) -> str:
        """Choose the next token, and give the text that is settled by it."""
        language, sequence = self._language, self.sequence
        if not self._is_plain:
            logits = adjusted(logits, self._settings, sequence, self.prompt_length, self._count)
        sequence.append(token := self._sampler(logits))
        self._times.append(time.perf_counter())
        piece = self._text.add(token)
        has_ended = token in language.ends or language.has_stopped(sequence)
        is_enough = len(sequence) - self.prompt_length == self._count
        if has_ended or is_enough or self._text.has_stopped or len(sequence) > self.capacity:
            piece += self._text.end()
            self.stop = "end" if has_ended or self._text.has_stopped else "tokens" if is_enough else "context"
        self._pieces.append(piece)
        return piece

    def result(self, weights: str) -> Generation:
        times, tokens = self._times, self.sequence[self.prompt_length :]
        steps = times[1:] if len(tokens) > 1 else times
        rate, seconds = (len(steps) - 1) / (steps[-1] - steps[0]), times[1] - times[0]
        text = "".join(self._pieces)
        return Generation(text, tokens, rate, self.prompt_length, seconds, self.stop, weights, self.cached)
