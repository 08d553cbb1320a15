"""A compiled piece of an ATen graph, called on PyTorch's tensors where they lie."""

import copy
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.autograd.graph import increment_version

from satura import pipeline
from satura.arrays import to_torch
from satura.errors import ShapeError
from satura.frontends.torch.specs import TORCH_DTYPES, Spec
from satura.frontends.torch.steps import Piece
from satura.ir.arithmetic import Array
from satura.ir.dtypes import DType
from satura.ir.nodes import Shape
from satura.ir.specialise import shape_at
from satura.options import Options
from satura.runtime.gpu.queue import DeviceMemory

HOST = torch.device("cpu")
_CUDA_ALIGNMENT = 16
_address = torch.Tensor.data_ptr
_version = attrgetter("_version")


@dataclass(frozen=True)
class Placement:
    """Where a piece runs, and where it wants its tensors. A GPU that is given the host's memory copies it itself."""

    target: str
    memory: torch.device
    on_stream: bool


def placement(devices: Iterable[torch.device], asked: str | None) -> Placement:
    """For tensors on `devices`, under the option `device`."""
    gpu = next((device for device in devices if device.type == "cuda"), None)
    if gpu is not None and asked in (None, "cuda", str(gpu)):
        return Placement(str(gpu), gpu, on_stream=True)
    return Placement(asked or "cpu", HOST, on_stream=False)


@dataclass(frozen=True)
class _Binding:
    """An executable, and the state of the frozen tensors that were folded into it."""

    executable: Any
    stamp: list[int] | None
    watchers: list[weakref.ref[torch.Tensor]]


class CompiledPiece:
    """A piece, with one executable for each live set of frozen tensors.

    Dynamo shares a graph between instances of a module, and weights can be loaded anew, so the
    frozen tensors are looked at in every call.
    """

    def __init__(self, piece: Piece, options: Options, examples: Mapping[fx.Node, Any], sizes: Sequence[int]) -> None:
        """`examples` are tensors for a tolerance to be held on, and `sizes` are the values of the symbols in them."""
        self.specs, self.outputs = dict(piece.inputs), piece.outputs
        devices = [spec.device for _, spec in (*piece.inputs, *piece.outputs)]
        self.place = placement(devices, options.device)
        self.moves = any(device != self.place.memory for device in devices)
        self.reads = list(self.specs)
        known = all(node in examples for node in self.reads)
        arrays = (lambda: [on_host(examples[node], spec.at(sizes)) for node, spec in piece.inputs]) if known else None
        self.compiled = pipeline.compile_graph(piece.graph, replace(options, device=self.place.target), arrays)
        self.writes = [node for node, _ in piece.outputs]
        self._frozen_positions = [memory.position for memory in piece.graph.inputs if memory.frozen]
        self.frozen = [self.reads[position] for position in self._frozen_positions]
        self.variable = [self.reads[memory.position] for memory in piece.graph.inputs if not memory.frozen]
        self._updated = [self.variable.index(self.reads[position]) for _, position in piece.graph.updates]
        self._shapes = [x.shape for x in piece.graph.outputs[: len(piece.outputs)]]
        self._bindings: dict[tuple[int, ...], _Binding] = {}
        self._sizes: Sequence[int] = ()
        self._wrappers: list[Callable[[Array], torch.Tensor]] = []

    def at(self, sizes: Sequence[int]) -> "CompiledPiece":
        """One that can be run, given the value of each symbol. It shares this one's code and packed weights."""
        sized = copy.copy(self)
        sized.specs = {node: spec.at(sizes) for node, spec in self.specs.items()}
        sized.outputs = tuple((node, spec.at(sizes)) for node, spec in self.outputs)
        shapes = [shape_at(shape, sizes) for shape in self._shapes]
        sized._wrappers = [_wrapper(spec, shape) for (_, spec), shape in zip(sized.outputs, shapes, strict=True)]
        used = {symbol.number for symbol in self.compiled.plan.symbols}
        sized._sizes = tuple(size if number in used else 0 for number, size in enumerate(sizes))
        return sized

    def run(self, variable: Sequence[torch.Tensor], frozen: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """`variable` must be laid out as traced, and lie in the piece's own memory, where the results are too."""
        key = tuple(map(id, frozen))
        try:
            stamp = [*map(_address, frozen), *map(_version, frozen)]
        except RuntimeError:  # An inference tensor has no version, so it is bound anew each time.
            stamp = None
        binding = self._bindings.get(key)
        if binding is None or stamp is None or binding.stamp != stamp:
            binding = self._bind(key, stamp, frozen)
        if self._updated:
            increment_version([variable[n] for n in self._updated])
        if self.place.on_stream:
            return self._queue(binding, variable)
        arrays = binding.executable.run(list(map(_address, variable)), self._sizes)
        return [wrap(array) for wrap, array in zip(self._wrappers, arrays, strict=False)]

    def run_anywhere(self, values: Mapping[fx.Node, Any]) -> list[torch.Tensor]:
        """Like `run`, for tensors of any layout on any device."""
        variable = [laid_out(values[node], self.specs[node], self.place.memory) for node in self.variable]
        results = self.run(variable, [values[node] for node in self.frozen])
        for n in self._updated:
            if variable[n] is not values[self.variable[n]]:
                values[self.variable[n]].copy_(variable[n])
        if not self.moves:
            return results
        return [laid_out(result, spec, spec.device) for result, (_, spec) in zip(results, self.outputs, strict=True)]

    def _queue(self, binding: _Binding, variable: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """PyTorch's allocator reuses memory in the order of the stream, so nothing need outlive the call."""
        device = self.place.memory
        held = [_aligned(tensor, self.specs[node]) for node, tensor in zip(self.variable, variable, strict=True)]
        results = [_empty(spec, device) for _, spec in self.outputs]
        stream = torch.cuda.current_stream(device).cuda_stream
        binding.executable.run_on_device(list(map(_address, held)), list(map(_address, results)), stream)
        return results

    def _bind(self, key: tuple[int, ...], stamp: list[int] | None, frozen: Sequence[torch.Tensor]) -> _Binding:
        bindings = self._bindings
        bindings.pop(key, None)
        memory = partial(_on_device, device=self.place.memory) if self.place.on_stream else on_host
        arrays: dict[int, Any] = {
            position: memory(tensor, self.specs[node])
            for position, node, tensor in zip(self._frozen_positions, self.frozen, frozen, strict=True)
        }
        watchers = [weakref.ref(tensor, lambda _: bindings.pop(key, None)) for tensor in frozen]
        bindings[key] = binding = _Binding(self.compiled.bind(arrays), stamp, watchers)
        return binding


def on_host(tensor: torch.Tensor, spec: Spec) -> Array:
    """The buffer that a piece reads for `tensor`, shared if it can be."""
    # Through `data`, the array keeps the storage alive but not the tensor, whose end drops a binding.
    flat = _flat(laid_out(tensor.data, spec, HOST), spec)
    return np.from_dlpack(flat.view(torch.uint8)).view(spec.dtype.numpy).reshape(spec.memory_shape)


def _on_device(tensor: torch.Tensor, spec: Spec, device: torch.device) -> DeviceMemory:
    flat = _flat(_aligned(laid_out(tensor.data, spec, device), spec), spec)
    return DeviceMemory(flat.data_ptr(), flat.nbytes, flat)


def laid_out(tensor: torch.Tensor, spec: Spec, device: torch.device) -> torch.Tensor:
    """PyTorch's kernels do not always give the strides or the dtype that tracing foretold."""
    if tensor.shape != spec.shape:
        raise ShapeError(f"a tensor has shape {tuple(tensor.shape)}, but was traced with shape {spec.shape}")
    if tensor.dtype is TORCH_DTYPES[spec.dtype] and tensor.device == device:
        steps = zip(tensor.stride(), spec.strides, spec.shape, strict=True)
        if tensor.stride() == spec.strides or all(found == wanted or size == 1 for found, wanted, size in steps):
            return tensor
    return _copied(tensor, spec, device)


def _empty(spec: Spec, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(spec.shape, spec.strides, dtype=TORCH_DTYPES[spec.dtype], device=device)


def _copied(tensor: torch.Tensor, spec: Spec, device: torch.device) -> torch.Tensor:
    made, once = _empty(spec, device), tuple(slice(None) if step else slice(1) for step in spec.strides)
    made[once] = tensor.detach()[once]
    return made


def _aligned(tensor: torch.Tensor, spec: Spec) -> torch.Tensor:
    return _copied(tensor, spec, tensor.device) if tensor.data_ptr() % _CUDA_ALIGNMENT else tensor


def _flat(tensor: torch.Tensor, spec: Spec) -> torch.Tensor:
    return tensor.as_strided((prod(spec.memory_shape),), (1,))


def _wrapper(spec: Spec, shape: Shape) -> Callable[[Array], torch.Tensor]:
    """How a result's buffer, of `shape`, becomes a tensor with eager's strides."""
    row_major = tuple(prod(spec.shape[dim + 1 :]) for dim in range(len(spec.shape)))
    if (spec.shape, spec.strides) == (shape, row_major) and 0 not in spec.shape and spec.dtype is not DType.bfloat16:
        return torch.from_numpy
    return partial(_restrided, spec)


def _restrided(spec: Spec, array: Array) -> torch.Tensor:
    tensor: torch.Tensor = to_torch(array)
    return tensor.as_strided_(spec.shape, spec.strides)
