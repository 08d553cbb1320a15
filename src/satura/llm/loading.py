"""From a model's name to its `Language`, its weights and its plans, through the model cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING

from satura.errors import OptionError, UnsupportedError
from satura.llm import model_cache, sources
from satura.llm.compiled import Phase, Task, Weights
from satura.llm.formats import FLOATS, FORMATS
from satura.llm.text import Language
from satura.options import Options
from satura.runtime.gpu.devices import describe
from satura.search.cache.keys import compiler_key, digest, hardware_key, source_digest
from satura.search.garbage import without_full_collection

if TYPE_CHECKING:
    from satura.llm.building import Builder

_LEAST_PROMPT, _LEAST_CACHE = 32, 256  # positions, in plans of fixed sizes
_FRONT_END = ("composite", "frontends", "llm")  # These make the graphs, and `compiler_key` leaves them out.
_SHARES = {"step": 0.5, "prompt": 0.5, "batch": 0.5}  # of the budget


class Model:
    """A model as a user names it. Nothing is traced or compiled until a plan is asked for."""

    def __init__(
        self,
        name: str,
        format: str | None = None,
        device: str = "cpu",
        budget: float | None = None,
        cache: str | None = None,
    ) -> None:
        """With no `budget`, whatever plans the cache has will do."""
        if format not in (None, *FORMATS):
            raise OptionError(f"unknown weights {format!r}; the formats are {', '.join(FORMATS)}")
        if cache not in (None, *FLOATS):
            raise OptionError(f"unknown cache {cache!r}; the formats are {', '.join(FLOATS)}")
        self._options = Options(device) if budget is None else Options(device, budget)
        self.device = describe(device)
        self._source = source = sources.find(name)
        version = digest(repr((source.version, compiler_key(self.device), source_digest(*_FRONT_END))))
        self.format = format or source.format
        # Weights that are exact keep their keys exact too, so that their tokens are those of float32.
        self.cache = cache or ("f32" if self.format in FLOATS else "f16")
        hardware = hardware_key(self.device)
        self._label = model_cache.Label(source.name, self.format, device, hardware, None, version, budget or 0)
        self._weights: Weights | None = None
        self._builder: Builder | None = None

    @cached_property
    def language(self) -> Language:
        if found := model_cache.fetch_language(self._label):
            return found
        _require_pytorch()
        with without_full_collection():
            from satura.llm.published import load_language

            return load_language(self._source)

    def sizes(self, prompt: int, capacity: int) -> tuple[int, int] | None:
        """Those of the plans for a prompt and a full sequence of these lengths. On a CPU the same plans serve all."""
        context = self.language.context
        fixed = _bucket(prompt, _LEAST_PROMPT, context), _bucket(capacity, _LEAST_CACHE, context)
        return fixed if self.device.gpu else None

    def weights(self, task: Task) -> Weights:
        """If they have to be encoded, the graph of `task` says which are matrices."""
        self._weights = self._weights or model_cache.fetch_weights(self._label)
        if self._weights is None:
            with self._building() as builder:
                label = replace(self._label, budget=self._options.budget)
                self._weights = model_cache.keep_weights(
                    label, self.language, lambda: builder.encoded(self.format, task)
                )
        return self._weights

    def phase(self, task: Task) -> Phase:
        table = self.weights(task).table
        if found := model_cache.fetch_phase(self._label, task):
            return found
        with self._building() as builder:
            phase = builder.phase(task, table, replace(self._options, budget=self._options.budget * _SHARES[task.name]))
        model_cache.keep_phase(replace(self._label, budget=self._options.budget), task, phase)
        return phase

    def forget_trace(self) -> None:
        """It takes as much memory as the largest weight does in float32."""
        self._builder = None

    @contextmanager
    def _building(self) -> Iterator["Builder"]:
        _require_pytorch()
        with without_full_collection():
            from satura.llm.building import Builder

            self._builder = self._builder or Builder(self._source, self.language)
            yield self._builder


def _bucket(length: int, least: int, most: int) -> int:
    return min(max(1 << (length - 1).bit_length(), least), most)


def _require_pytorch() -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise UnsupportedError("compiling a language model needs PyTorch and transformers: pip install 'satura[llm]'")
