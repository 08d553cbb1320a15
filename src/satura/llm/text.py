"""Turns a prompt into tokens and tokens into text, as transformers does but without it."""

import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from satura.errors import ModelError, OptionError
from satura.llm.settings import Settings

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_BYTE = re.compile("<0x[0-9A-Fa-f]{2}>")  # SentencePiece spells a character that it has no token for in these.
# What `clean_up_tokenization_spaces` takes the spaces out of, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")

Prompt = str | Sequence[Mapping[str, Any]]  # a text, or the messages of a chat


class TooLongError(ModelError):
    """A prompt does not fit the model's context."""


@dataclass(frozen=True)
class Rescaling:
    """Rotary frequencies that change once a sequence is longer than `length`."""

    length: int
    is_gradual: bool = False  # They change again with every further position.
    rereads: bool = False  # When they change, the sequence is read again from its start.

    def stage(self, length: int) -> int:
        """It is the same for lengths that have the same frequencies."""
        beyond = max(length - self.length, 0)
        return beyond if self.is_gradual else min(beyond, 1)


@dataclass(frozen=True)
class Language:
    """A model's tokenizer, chat template and generation settings, as plain data."""

    tokenizer: str  # as in tokenizer.json
    template: str | None
    special: dict[str, str]  # the tokens that a template may name, such as bos_token
    settings: Settings
    vocabulary: int  # tokens that have an embedding
    context: int
    split_special_tokens: bool = False
    clean_up_spaces: bool = False
    # Text that transformers treats specially in a prompt and Satura does not, with the setting that asks for it.
    markers: dict[str, str] = field(default_factory=dict)
    rescaling: Rescaling | None = None

    @property
    def ends(self) -> tuple[int, ...]:
        return self.settings.honoured.eos_token_id

    @cached_property
    def _tokenizer(self) -> "Tokenizer":
        from tokenizers import Tokenizer  # `satura cache` runs without it.

        tokenizer = Tokenizer.from_str(self.tokenizer)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = self.split_special_tokens
        return tokenizer

    def encode(self, text: str, special: bool = True) -> list[int]:
        """With `special`, the tokenizer adds what it puts around a text, such as a first token."""
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=special).ids
        return tokens

    def prompt(self, prompt: Prompt, raw: bool = False, system: str | None = None) -> list[int]:
        """A text becomes a user's turn in the chat template, unless there is none or `raw` is set."""
        messages = _messages(prompt, system)
        if raw and not (isinstance(prompt, str) and system is None):
            raise OptionError("a raw prompt is one text, with no messages and no system prompt")
        if self.template is None and not (isinstance(prompt, str) and system is None):
            raise ModelError("the model has no chat template, so it takes one text, with no messages or system prompt")
        text = "".join(x["content"] for x in messages if isinstance(x.get("content"), str))
        is_plain = raw or self.template is None
        tokens = self.encode(text) if is_plain else self.encode(self._chat(messages), special=False)
        for marker, setting in self.markers.items():
            if marker in text:
                warnings.warn(f"the prompt has {marker!r}, and the tokenizer's {setting} is ignored", stacklevel=2)
        if not tokens:
            raise ModelError("the prompt is empty: the model's tokenizer finds no token in it")
        if len(tokens) > self.context:
            raise TooLongError(f"the prompt has {len(tokens)} tokens, and the model's context holds {self.context}")
        if max(tokens) >= self.vocabulary:
            name = self._tokenizer.id_to_token(max(tokens))
            raise ModelError(f"the prompt has the token {name!r}, which the model has no embedding for")
        return tokens

    def stream(self, tokens: Iterable[int], prompt: Sequence[int] = ()) -> Iterator[str]:
        """The text that tokens add to a prompt's, in pieces."""
        text = GrowingText(self, prompt)
        yield from filter(None, map(text.add, tokens))
        yield from filter(None, [text.end()])

    def has_stopped(self, tokens: Sequence[int]) -> bool:
        """Whether the last token completes a stop string, which may begin in the prompt or be a special token."""
        if not (stops := self.settings.honoured.stop_strings):
            return False
        tail = [*self._tail(tokens[:-1], max(map(len, stops))), tokens[-1]]
        text, *earlier = (self._tokenizer.decode(tail[: -n or None], skip_special_tokens=False) for n in range(5))
        # An unfinished character can garble the text before it, so this looks back over all four of its bytes.
        old = max(len(os.path.commonprefix([before, text])) for before in earlier)  # noqa: RUF071
        return any(stop in text[max(old - len(stop) + 1, 0) :] for stop in stops)

    def _tail(self, tokens: Sequence[int], characters: int = 1) -> list[int]:
        """A suffix of `tokens` that is enough context to decode later ones, with over `characters` of text."""
        for start in reversed(range(len(tokens))):
            first = self._tokenizer.decode([tokens[start]])
            is_boundary = first and not first.startswith(_UNFINISHED) and not self._is_byte(tokens[start])
            if is_boundary and len(self._tokenizer.decode(tokens[start:])) > characters:
                return list(tokens[start:])
        return list(tokens)

    def _is_byte(self, token: int) -> bool:
        return bool(_BYTE.fullmatch(self._tokenizer.id_to_token(token) or ""))

    def _chat(self, messages: list[dict[str, Any]]) -> str:
        # A template comes with the model, so it runs in a sandbox. The text is only ever a value in it.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _raise, "strftime_now": datetime.now().strftime}
        given = {"messages": messages, "tools": None, "documents": None}
        try:
            return environment.from_string(self.template or "").render(self.special | given, add_generation_prompt=True)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ModelError(f"the model's chat template failed ({error}); --raw goes without it") from error


class GrowingText:
    """The text that tokens add to a prompt's, up to a stop string. A piece comes once no later token can change it."""

    def __init__(self, language: Language, prompt: Sequence[int], stops: Sequence[str] = ()) -> None:
        self._language, self._decode, self._stops = language, language._tokenizer.decode, stops
        # A token's text depends on those before it: at the very start, for one, a word loses its space.
        self._recent = language._tail(prompt)
        self._shown, self._in_bytes = len(self._decode(self._recent)), False
        self._uncleaned = self._unsure = ""
        self.has_stopped = False

    def add(self, token: int) -> str:
        self._recent.append(token)
        # One bad byte turns its entire run of byte tokens into replacement characters, so a run waits for its end.
        self._in_bytes = self._language._is_byte(token) or (self._in_bytes and not self._decode([token]))
        text = self._decode(self._recent)
        if len(text) <= self._shown or self._in_bytes or text.endswith(_UNFINISHED):
            return ""
        piece, self._recent = text[self._shown :], self._language._tail(self._recent)
        self._shown = len(self._decode(self._recent))
        return self._before_stop(self._cleaned_up(piece, False), False)

    def end(self) -> str:
        rest = self._decode(self._recent)[self._shown :]
        return "" if self.has_stopped else self._before_stop(self._cleaned_up(rest, True), True)

    def _cleaned_up(self, piece: str, is_last: bool) -> str:
        if not self._language.clean_up_spaces:
            return piece
        waiting = self._uncleaned + piece
        # Each pattern is a space and at most three more characters, so none crosses three non-spaces in a row.
        settled = re.match(".*" if is_last else ".*[^ ]{3}", waiting, re.DOTALL)
        piece, self._uncleaned = (settled[0], waiting[settled.end() :]) if settled else ("", waiting)
        for spaced in _SPACED:
            piece = piece.replace(spaced, spaced.strip())
        return piece

    def _before_stop(self, piece: str, is_last: bool) -> str:
        waiting = self._unsure + piece
        if found := [at for stop in self._stops if (at := waiting.find(stop)) >= 0]:
            self.has_stopped = True
            return waiting[: min(found)]
        starts = (at for at in range(len(waiting)) if any(stop.startswith(waiting[at:]) for stop in self._stops))
        settled = len(waiting) if is_last else next(starts, len(waiting))
        self._unsure = waiting[settled:]
        return waiting[:settled]


def _messages(prompt: object, system: object) -> list[dict[str, Any]]:
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}] if prompt else []
    if not isinstance(prompt, list | tuple):
        raise ModelError(f"a prompt is a text or a list of messages, not {type(prompt).__name__}")
    if not prompt:
        raise ModelError("the prompt is empty")
    for number, message in enumerate(prompt, 1):
        if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
            raise ModelError(f"message {number} is no dict with a 'role' and a 'content': {message!r:.80}")
        if not isinstance(message.get("content"), str | list) and "tool_calls" not in message:
            raise ModelError(f"message {number} has no text as its 'content': {message!r:.80}")
    if system is not None and not isinstance(system, str):
        raise OptionError(f"the system prompt must be a text, not {type(system).__name__}")
    if system is not None and prompt[0]["role"] == "system":
        raise OptionError("the messages begin with a system prompt, so no other can be given")
    messages = [*([] if system is None else [{"role": "system", "content": system}]), *map(dict, prompt)]
    for message in messages:
        try:
            str(message.get("content")).encode()
        except UnicodeEncodeError as error:
            raise ModelError(f"the prompt is not UTF-8 text, from its character {error.start + 1} on") from None
    return messages


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only shows what it holds."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
