"""From a model's name to its `Language` and its compiled plans, through the model cache. `satura generate` calls it."""

from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec

from satura.errors import UnsupportedError
from satura.llm import model_cache, sources
from satura.llm.compiled import Compiled
from satura.llm.text import Language
from satura.options import Options
from satura.runtime.gpu.devices import describe
from satura.search.cache.keys import compiler_key, digest, hardware_key, source_digest
from satura.search.garbage import without_full_collection

_LEAST_PROMPT, _LEAST_CACHE = 32, 256  # positions, in plans of fixed sizes
_FRONT_END = ("composite", "frontends", "llm")  # These make the graphs, and `compiler_key` leaves them out.


class Model:
    """A model as a user names it. Nothing is traced or compiled until `compiled` is asked for."""

    def __init__(self, name: str, format: str | None = None, device: str = "cpu", budget: float | None = None) -> None:
        """With no `budget`, whatever plans the cache has will do."""
        self._options = Options(device) if budget is None else Options(device, budget)
        self._device = describe(device)
        self._source = source = sources.find(name)
        version = digest(repr((source.version, compiler_key(self._device), source_digest(*_FRONT_END))))
        self.format = format or source.format
        hardware = hardware_key(self._device)
        self._label = model_cache.Label(source.name, self.format, device, hardware, None, version, budget or 0)

    @cached_property
    def language(self) -> Language:
        if found := model_cache.fetch_language(self._label):
            return found
        _require_pytorch()
        with without_full_collection():
            from satura.llm.published import load_language

            return load_language(self._source)

    def compiled(self, prompt: int, capacity: int) -> Compiled:
        """For a prompt and a full sequence of these lengths. On a CPU one pair of plans serves them all."""
        context = self.language.context
        sizes = (_bucket(prompt, _LEAST_PROMPT, context), _bucket(capacity, _LEAST_CACHE, context))
        label = replace(self._label, sizes=sizes if self._device.gpu else None)
        if found := model_cache.fetch(label):
            return found
        _require_pytorch()
        with without_full_collection():
            from satura.llm.building import build

            model = build(self._source, self.language, self.format, label.sizes, self._options)
        model_cache.keep(replace(label, budget=self._options.budget), self.language, model)
        return model


def _bucket(length: int, least: int, most: int) -> int:
    return min(max(1 << (length - 1).bit_length(), least), most)


def _require_pytorch() -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise UnsupportedError("compiling a language model needs PyTorch and transformers: pip install 'satura[llm]'")
