"""Reads a GGUF file's weights as they are packed, for `published`, and what transformers leaves out of its settings."""

from functools import lru_cache
from pathlib import Path
from typing import Any
from unittest import mock

import gguf
import numpy as np
import torch
from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint

from satura.errors import UnsupportedError
from satura.ir.dtypes import Array, DType
from satura.llm import gguf_blocks, rounding
from satura.llm.formats import Coded
from satura.llm.weights import Published

_ENDS = ("eos", "eot", "eom")  # of a text, a turn and a message
_HALVES = {"F16": DType.float16, "BF16": DType.bfloat16}


def _reader(path: Path) -> gguf.GGUFReader:
    """Opening a file takes seconds, since its whole vocabulary is parsed."""
    return _opened(path, path.stat().st_ctime_ns)


@lru_cache(maxsize=1)
def _opened(path: Path, _: int) -> gguf.GGUFReader:
    return gguf.GGUFReader(path)


def _field(path: Path, name: str) -> Any:
    fields = _reader(path).fields
    found = fields.get(name.format(fields["general.architecture"].contents()))
    return found.contents() if found else None


def completed(config: Any, path: Path) -> Any:
    """The configuration, with the file's scaling of rotary embeddings."""
    if (_field(path, "split.count") or 1) > 1:
        raise UnsupportedError("it is one of several parts; join them with llama-gguf-split --merge")
    kind, rope = _field(path, "{}.rope.scaling.type"), getattr(config, "rope_parameters", None) or {}
    if kind in ("linear", "yarn") and rope.get("rope_type") == "default":
        rope |= {"rope_type": kind, "factor": _field(path, "{}.rope.scaling.factor") or 1.0}
        if kind == "yarn":
            trained = _field(path, "{}.rope.scaling.original_context_length")
            rope["original_max_position_embeddings"] = trained or config.max_position_embeddings
    if any(x.name.startswith("rope_factors") for x in _reader(path).tensors) and rope.get("rope_type") != "longrope":
        raise UnsupportedError("transformers does not read its two tables of rotary factors")
    return config


def generation(path: Path) -> dict[str, Any]:
    ends = (_field(path, f"tokenizer.ggml.{name}_token_id") for name in _ENDS)
    return {"eos_token_id": [x for x in dict.fromkeys(ends) if x is not None]}


def rescale(model: Any, path: Path) -> None:
    """The files of Llama 3 have its scaling as a tensor, which divides the rotary frequencies."""
    for factors in (x.data for x in _reader(path).tensors if x.name == "rope_freqs.weight"):
        for module in (x for x in model.modules() if hasattr(x, "inv_freq")):
            module.inv_freq = module.inv_freq / torch.tensor(factors)


def weights(path: Path, model: Any) -> tuple[dict[str, Published], set[str]]:
    """The weights of `model`, and the names of those that the file lacks.

    Transformers knows how each architecture's tensors were renamed, reordered and joined. Here it is handed the numbers
    of a narrow matrix's rows in place of the rows, so its result says where each belongs.
    """
    reader, narrow, starts = _reader(path), list[tuple[Array, Any]](), [0]

    def numbered(data: Array, kind: Any, unpack: Any = gguf.dequantize) -> Array:
        if kind is gguf.GGMLQuantizationType.F32 or data.ndim < 2:
            return np.asarray(unpack(data, kind), np.float32)
        narrow.append((data.reshape(-1, data.shape[-1]), kind))
        starts.append(starts[-1] + len(narrow[-1][0]))
        return np.arange(starts[-2], starts[-1], dtype=np.float64).reshape(*data.shape[:-1], 1)

    with mock.patch.object(gguf, "dequantize", numbered), mock.patch.object(gguf, "GGUFReader", return_value=reader):
        tensors = load_gguf_checkpoint(str(path), return_tensors=True, model_to_load=model)["tensors"]  # type: ignore[no-untyped-call]
    wanted, found = model.state_dict(keep_vars=True), {}
    for name, tensor in tensors.items():
        shape = tuple(wanted[name].shape)
        if tensor.dtype is torch.float64:
            found[name] = _matrix(name, tensor.numpy().astype(np.int64), shape, narrow, starts)
        else:
            found[name] = Published(shape, tensor.reshape(shape).numpy)
    tied = {id(wanted[name]): weight for name, weight in found.items()}
    found = {name: tied[id(x)] for name, x in wanted.items() if id(x) in tied} | found
    return found, {name for name, _ in model.named_parameters(remove_duplicate=False)} - found.keys()


def _matrix(
    name: str, numbers: Array, shape: tuple[int, ...], narrow: list[tuple[Array, Any]], starts: list[int]
) -> Published:
    is_transposed = numbers.shape == (*shape[:-2], 1, shape[-1]) != (*shape[:-1], 1)
    if not is_transposed and numbers.shape != (*shape[:-1], 1):
        raise UnsupportedError(f"its tensor for {name} does not have the shape {shape}")
    numbers = numbers.reshape(-1)
    origins = np.searchsorted(starts, numbers, "right") - 1
    kind, *others = {narrow[at][1] for at in np.unique(origins)}
    if others:
        raise UnsupportedError(f"the parts of {name} are in different formats")
    length = shape[-2 if is_transposed else -1]

    def data(at: slice) -> Array:
        rows = np.empty((len(numbers[at]), narrow[origins[0]][0].shape[1]), narrow[origins[0]][0].dtype)
        for origin in np.unique(origins[at]):
            own = origins[at] == origin
            rows[own] = narrow[origin][0][numbers[at][own] - starts[origin]]
        return rows

    def floats(at: slice) -> Array:
        return data(at).view(_HALVES[kind.name].numpy) if kind.name in _HALVES else gguf.dequantize(data(at), kind)

    def rows(at: slice) -> Array | Coded:
        if kind.name in gguf_blocks.KINDS:
            return gguf_blocks.coded(kind.name, data(at), gguf.GGML_QUANT_SIZES[kind][1])
        # The other types look their numbers up in tables. Eight bits hold those closely.
        return floats(at) if kind.name in _HALVES else rounding.rounded(floats(at), 8)

    def whole() -> Array:
        matrix = floats(slice(None)).reshape(*shape[:-2], -1, length)
        return matrix.swapaxes(-1, -2) if is_transposed else matrix

    return Published(shape, whole, rows, is_transposed, kind.name)
