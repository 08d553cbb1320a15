"""Applies a model's generation settings to a step's logits, before a token is chosen."""

from collections.abc import Iterable, Sequence

import numpy as np

from satura.ir.dtypes import Array
from satura.llm.settings import Honoured


def adjusted(logits: Array, settings: Honoured, tokens: Sequence[int], prompt: int, count: int) -> Array:
    """The logits of the token after `tokens`, of which `prompt` were given and at most `count` are to be generated.

    The steps do not commute, so they come in the order that transformers has them in.
    """
    logits, length, new = logits.copy(), len(tokens), len(tokens) - prompt
    ends = [token for token in settings.eos_token_id if token < len(logits)]

    def ban(banned: Iterable[int]) -> None:
        logits[[token for token in banned if token < len(logits)]] = -np.inf

    for phrase, bias in dict(settings.sequence_bias).items():
        if phrase[-1] < len(logits) and _ends_with(tokens, phrase[:-1]):
            logits[phrase[-1]] += bias
    # To transformers, the prompt of a decoder-only model is the encoder's input too.
    _penalise(logits, tokens[:prompt], 1 / settings.encoder_repetition_penalty)
    _penalise(logits, tokens, settings.repetition_penalty)
    ban(_repeating(tokens, tokens, settings.no_repeat_ngram_size))
    ban(_repeating(tokens[:prompt], tokens, settings.encoder_no_repeat_ngram_size))
    bad_words = (word for word in settings.bad_words_ids if len(word) > 1 or word[0] not in ends)
    ban(word[-1] for word in bad_words if _ends_with(tokens, word[:-1]))
    if length < (settings.min_length if settings.min_new_tokens is None else prompt + settings.min_new_tokens):
        ban(ends)
    for forced, is_due in (
        (settings.forced_bos_token_id, length == 1),
        (settings.forced_eos_token_id, new == count - 1),
    ):
        if forced and is_due:
            logits[:] = -np.inf
            logits[list(forced)] = 0
    if settings.remove_invalid_values:
        np.nan_to_num(logits, copy=False)
    if (decay := settings.exponential_decay_length_penalty) and new > decay[0]:
        finite = [token for token in ends if np.isfinite(logits[token])]
        with np.errstate(over="ignore"):
            raised = logits[finite] + np.abs(logits[finite]) * (np.float64(decay[1]) ** (new - decay[0]) - 1)
        logits[finite] = np.minimum(raised, np.finfo(logits.dtype).max)
    ban(settings.suppress_tokens)
    if new == int(prompt == 1 and bool(settings.forced_bos_token_id)):  # A forced first token is not the beginning.
        ban(settings.begin_suppress_tokens)
    return logits


def _ends_with(tokens: Sequence[int], phrase: tuple[int, ...]) -> bool:
    return not phrase or tuple(tokens[-len(phrase) :]) == phrase


def _penalise(logits: Array, tokens: Sequence[int], penalty: float) -> None:
    """A penalty above 1 makes each of these tokens less likely, whatever the sign of its logit."""
    if penalty != 1:
        at = np.asarray(tokens)
        logits[at] = np.where(logits[at] < 0, logits[at] * penalty, logits[at] / penalty)


def _repeating(source: Sequence[int], tokens: Sequence[int], size: int) -> list[int]:
    """The tokens that, after `tokens`, would complete an n-gram of this size that `source` has."""
    if not 0 < size <= len(source):
        return []
    ngrams = np.lib.stride_tricks.sliding_window_view(np.asarray(source), size)
    return list(ngrams[(ngrams[:, :-1] == tokens[len(tokens) - size + 1 :]).all(axis=1), -1])
