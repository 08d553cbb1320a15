"""Between text and tokens, as transformers does it but without importing it."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from satura.errors import ModelError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class Language:
    """All that a model says about its text."""

    tokenizer: str  # as in tokenizer.json
    template: str | None
    special: dict[str, str]  # the tokens that a template may name, such as bos_token
    ends: tuple[int, ...]
    vocabulary: int  # tokens that have an embedding
    context: int

    @cached_property
    def _tokenizer(self) -> "Tokenizer":
        from tokenizers import Tokenizer  # `satura cache` runs without it.

        tokenizer = Tokenizer.from_str(self.tokenizer)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def encode(self, text: str, special: bool = True) -> list[int]:
        """With `special`, the tokenizer adds what it puts around a text, such as a first token."""
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=special).ids
        return tokens

    def prompt(self, text: str, raw: bool) -> list[int]:
        """The tokens of a prompt: a user's turn in the chat template, or with `raw` or no template the text itself."""
        tokens = self.encode(text) if raw or self.template is None else self.encode(self._turn(text), special=False)
        if not tokens:
            raise ModelError("the prompt is empty: the model's tokenizer finds no token in it")
        if len(tokens) > self.context:
            raise ModelError(f"the prompt has {len(tokens)} tokens, and the model's context holds {self.context}")
        if max(tokens) >= self.vocabulary:
            name = self._tokenizer.id_to_token(max(tokens))
            raise ModelError(f"the prompt has the token {name!r}, which the model has no embedding for")
        return tokens

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text of tokens, in pieces as they come. A character whose bytes span tokens waits for its last."""
        # A token's text depends on the one before it, so each piece is decoded after the one last shown.
        shown, waiting, before = list[int](), list[int](), ""
        for token in tokens:
            waiting.append(token)
            text = self._tokenizer.decode(shown + waiting)
            if len(text) > len(before) and not text.endswith(_UNFINISHED):
                yield text[len(before) :]
                shown, waiting, before = waiting, [], self._tokenizer.decode(waiting)
        if rest := self._tokenizer.decode(shown + waiting)[len(before) :]:
            yield rest

    def _turn(self, text: str) -> str:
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
