"""Turns a prompt into tokens and tokens into text for `satura generate`, as transformers does but without it."""

import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from satura.errors import ModelError
from satura.llm.settings import Settings

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_BYTE = re.compile("<0x[0-9A-Fa-f]{2}>")  # SentencePiece spells a character that it has no token for in these.
# What `clean_up_tokenization_spaces` takes the spaces out of, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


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

    def prompt(self, text: str, raw: bool) -> list[int]:
        """The tokens of a prompt: a user's turn in the chat template, or with `raw` or no template the text itself."""
        tokens = self.encode(text) if raw or self.template is None else self.encode(self._chat(text), special=False)
        for marker, setting in self.markers.items():
            if marker in text:
                warnings.warn(f"the prompt has {marker!r}, and the tokenizer's {setting} is ignored", stacklevel=2)
        if not tokens:
            raise ModelError("the prompt is empty: the model's tokenizer finds no token in it")
        if len(tokens) > self.context:
            raise ModelError(f"the prompt has {len(tokens)} tokens, and the model's context holds {self.context}")
        if max(tokens) >= self.vocabulary:
            name = self._tokenizer.id_to_token(max(tokens))
            raise ModelError(f"the prompt has the token {name!r}, which the model has no embedding for")
        return tokens

    def stream(self, tokens: Iterable[int], prompt: Sequence[int] = ()) -> Iterator[str]:
        """The text that tokens add to a prompt's, in pieces. Each comes as soon as no later token can change it."""
        pieces = self._decoded(tokens, prompt)
        return _cleaned_up(pieces) if self.clean_up_spaces else pieces

    def has_stopped(self, tokens: Sequence[int]) -> bool:
        """Whether the last token completes a stop string, which may begin in the prompt or be a special token."""
        if not (stops := self.settings.honoured.stop_strings):
            return False
        tail = [*self._tail(tokens[:-1], max(map(len, stops))), tokens[-1]]
        text, *earlier = (self._tokenizer.decode(tail[: -n or None], skip_special_tokens=False) for n in range(5))
        # An unfinished character can garble the text before it, so this looks back over all four of its bytes.
        old = max(len(os.path.commonprefix([before, text])) for before in earlier)  # noqa: RUF071
        return any(stop in text[max(old - len(stop) + 1, 0) :] for stop in stops)

    def _decoded(self, tokens: Iterable[int], prompt: Sequence[int]) -> Iterator[str]:
        # A token's text depends on those before it: at the very start, for one, a word loses its space.
        recent = self._tail(prompt)
        shown, in_bytes = len(self._tokenizer.decode(recent)), False
        for token in tokens:
            recent.append(token)
            # One bad byte turns its entire run of byte tokens into replacement characters, so a run waits for its end.
            in_bytes = self._is_byte(token) or (in_bytes and not self._tokenizer.decode([token]))
            text = self._tokenizer.decode(recent)
            if len(text) > shown and not in_bytes and not text.endswith(_UNFINISHED):
                yield text[shown:]
                recent = self._tail(recent)
                shown = len(self._tokenizer.decode(recent))
        if rest := self._tokenizer.decode(recent)[shown:]:
            yield rest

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

    def _chat(self, text: str) -> str:
        # A template comes with the model, so it runs in a sandbox. The text is only ever a value in it.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _raise, "strftime_now": datetime.now().strftime}
        given = {"messages": [{"role": "user", "content": text}], "tools": None, "documents": None}
        try:
            return environment.from_string(self.template or "").render(self.special | given, add_generation_prompt=True)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ModelError(f"the model's chat template failed ({error}); --raw goes without it") from error


def _cleaned_up(pieces: Iterable[str]) -> Iterator[str]:
    def cleaned(text: str) -> str:
        for spaced in _SPACED:
            text = text.replace(spaced, spaced.strip())
        return text

    waiting = ""
    for piece in pieces:
        waiting += piece
        # Each pattern is a space and at most three more characters, so none crosses three non-spaces in a row.
        if settled := re.match(".*[^ ]{3}", waiting, re.DOTALL):
            yield cleaned(settled[0])
            waiting = waiting[settled.end() :]
    if waiting:
        yield cleaned(waiting)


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
