"""Compiles one `Piece` of an ATen graph, and calls it on the memory of PyTorch's tensors. `AtenRunner` makes one
for each piece.
"""

import copy
import ctypes
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from operator import or_
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.autograd.graph import increment_version

from satura.compiler import pipeline, segmented
from satura.errors import ShapeError
from satura.frontends.torch.specs import TORCH_DTYPES, Spec
from satura.frontends.torch.steps import Piece
from satura.ir.dtypes import Array, DType
from satura.ir.graph.nodes import Graph
from satura.ir.graph.specialise import Values
from satura.options import Options
from satura.runtime.gpu.queue import DeviceMemory
from satura.search.graph.partitioned import Examples
from satura.torch.frozen import Snapshot
from satura.torch.results import Layout, TensorPool, adopted

Request = tuple[Graph, Options, Examples | None]
HOST = torch.device("cpu")
_CUDA_ALIGNMENT = 16
_UNBOUND: tuple[None, Any] = None, None
_address = torch.Tensor.data_ptr


@dataclass(frozen=True)
class Placement:
    """Where a piece runs, and where its tensors must be."""

    target: str
    memory: torch.device  # If this is the host and the target is a GPU, the runtime copies the tensors.
    on_stream: bool  # Whether its kernels are queued on PyTorch's current CUDA stream.


def placement(devices: Iterable[torch.device], asked: str | None) -> Placement:
    """The placement for tensors on `devices`. `asked` is the option `device`."""
    gpu = next((device for device in devices if device.type == "cuda"), None)
    if gpu is not None and asked in (None, "cuda", str(gpu)):
        return Placement(str(gpu), gpu, on_stream=True)
    return Placement(asked or "cpu", HOST, on_stream=False)


def request(piece: Piece, options: Options, examples: Mapping[fx.Node, Any], sizes: Sequence[int]) -> Request:
    """The arguments of `compile_graph` for a piece. In `examples`, the symbols have the values `sizes`."""
    known = all(node in examples for node, _ in piece.inputs)
    arrays = (lambda: [on_host(examples[node], spec.at(sizes)) for node, spec in piece.inputs]) if known else None
    place = placement(_devices(piece), options.device)
    if place.on_stream:
        options = replace(options, tf32=_allows_tf32(piece), tf32_weights=_tf32_weights(piece))
    return piece.graph, replace(options, device=place.target), arrays


def _allows_tf32(piece: Piece) -> bool:
    """Whether PyTorch's own settings would let eager use TF32 for all of a piece's products."""
    settings = [torch.backends.cuda.matmul]
    settings += [torch.backends.cudnn.conv] * any("convolution" in str(node.target) for node in piece.nodes)  # type: ignore[attr-defined]
    return all(setting.fp32_precision == "tf32" for setting in settings)


def _tf32_weights(piece: Piece) -> frozenset[tuple[int, ...]]:
    """By default eager uses TF32 for convolutions alone. These are the shapes that only their weights have."""
    if torch.backends.cudnn.conv.fp32_precision != "tf32":  # type: ignore[attr-defined]
        return frozenset()
    shapes: dict[bool, set[tuple[int, ...]]] = {False: set(), True: set()}
    for x in (x for x in piece.graph.inputs if x.frozen and x.dtype is DType.float32):
        node = piece.inputs[x.position][0]
        shapes[all(y.target is torch.ops.aten.convolution.default and y.args[1] is node for y in node.users)].add(
            x.shape
        )
    return frozenset(shapes[True] - shapes[False])


def _devices(piece: Piece) -> list[torch.device]:
    return [spec.device for _, spec in (*piece.inputs, *piece.outputs)]


class CompiledPiece:
    """A piece, with one executable for each live set of frozen tensors.

    Dynamo shares a graph between instances of a module, and weights can be loaded anew, so the
    frozen tensors are looked at in every call.
    """

    def __init__(self, piece: Piece, options: Options, compiled: pipeline.CompiledGraph) -> None:
        self.specs, self.outputs, self.compiled = dict(piece.inputs), piece.outputs, compiled
        devices = _devices(piece)
        self.place = placement(devices, options.device)
        self.crosses_devices = any(device != self.place.memory for device in devices)
        self.reads = list(self.specs)
        self.writes = [node for node, _ in piece.outputs]
        self._frozen_positions = [memory.position for memory in piece.graph.inputs if memory.frozen]
        self.frozen = [self.reads[position] for position in self._frozen_positions]
        self.variable = [self.reads[memory.position] for memory in piece.graph.inputs if not memory.frozen]
        self.updated = [self.variable.index(self.reads[position]) for _, position in piece.graph.updates]
        self.pools = [TensorPool(TORCH_DTYPES[spec.dtype]) for _, spec in piece.outputs]
        self._bindings: dict[tuple[Any, ...], tuple[Snapshot, Any]] = {}  # By the frozen tensors' addresses.
        self.sizes: Sequence[int] = ()
        self.layouts: list[Layout] = []

    def at(self, sizes: Sequence[int]) -> "CompiledPiece":
        """A copy that can be run at these values of the symbols. It shares this one's code and packed weights."""
        sized = copy.copy(self)
        sized.specs = {node: spec.at(sizes) for node, spec in self.specs.items()}
        sized.outputs = tuple((node, spec.at(sizes)) for node, spec in self.outputs)
        sized.layouts = [(spec.shape, spec.strides) for _, spec in sized.outputs]
        used = {symbol.number for symbol in self.compiled.plan.symbols}
        sized.sizes = tuple(size if number in used else 0 for number, size in enumerate(sizes))
        return sized

    def bound(self, frozen: Sequence[torch.Tensor], strides: tuple[Any, ...] = ()) -> Any:
        """The executable for these frozen tensors as they are now."""
        key = tuple(map(_address, frozen)) + strides
        snapshot, executable = self._bindings.get(key, _UNBOUND)
        if snapshot is None or (frozen and not snapshot.holds_for(frozen)):
            return self._bind(key, frozen)
        return executable

    def unbind(self) -> None:
        """Free all packed weights."""
        self._bindings.clear()

    def run(
        self, variable: Sequence[torch.Tensor], frozen: Sequence[torch.Tensor], strides: tuple[Any, ...] = ()
    ) -> list[torch.Tensor]:
        """`variable` must have the traced layout and lie on the device `place.memory`, as the results will.

        `strides` are those of `frozen`, if no guard fixes them: `w.data = w.data.t()` changes nothing else.
        """
        executable = self.bound(frozen, strides)
        if self.updated:
            increment_version([variable[n] for n in self.updated])
        if self.place.on_stream:
            return self._queue(executable, variable)
        if self.place.target != "cpu":
            arrays = executable.run(list(map(_address, variable)), self.sizes)
            return [adopted(x).as_strided_(*layout) for x, layout in zip(arrays, self.layouts, strict=False)]
        results = list(map(TensorPool.take, self.pools, self.layouts))
        executable.run_into(map(_address, variable), map(_address, results), self.sizes)
        return results

    def run_anywhere(self, values: Mapping[fx.Node, Any]) -> list[torch.Tensor]:
        """Like `run`, for tensors of any layout on any device."""
        variable = [with_layout(values[node], self.specs[node], self.place.memory) for node in self.variable]
        frozen = [values[node] for node in self.frozen]
        results = self.run(variable, frozen, tuple(map(torch.Tensor.stride, frozen)))
        for n in self.updated:
            if variable[n] is not values[self.variable[n]]:
                values[self.variable[n]].copy_(variable[n])
        if not self.crosses_devices:
            return results
        return [with_layout(result, spec, spec.device) for result, (_, spec) in zip(results, self.outputs, strict=True)]

    def _queue(self, executable: Any, variable: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """PyTorch's allocator reuses memory in the order of the stream, so nothing need outlive the call."""
        device = self.place.memory
        addresses = list(map(_address, variable))
        if reduce(or_, addresses, 0) % _CUDA_ALIGNMENT:
            held = [_aligned(x, self.specs[node]) for node, x in zip(self.variable, variable, strict=True)]
            results = self._queue(executable, held)
            for n in (n for n in self.updated if held[n] is not variable[n]):
                variable[n].detach().copy_(held[n])
            return results
        results = [spec.empty(device) for _, spec in self.outputs]
        nbytes = executable.scratch_bytes(self.sizes)
        scratch = torch.empty(nbytes, dtype=torch.uint8, device=device) if nbytes else None
        stream = torch._C._cuda_getCurrentRawStream(device.index)  # `current_stream` takes longer than a launch.
        lent = 0 if scratch is None else _address(scratch)
        executable.run_on_device(addresses, list(map(_address, results)), stream, lent, self.sizes)
        return results

    def _bind(self, key: tuple[Any, ...], frozen: Sequence[torch.Tensor]) -> Any:
        """Fold and pack `frozen` into a new executable, and drop those that it makes stale."""
        bindings = self._bindings
        outdated = [other for other, (old, _) in list(bindings.items()) if old.is_outdated_by(frozen)]
        for stale in (key, *outdated):
            bindings.pop(stale, None)
        memory = {
            position: self._borrowed(tensor, self.specs[node])
            for position, node, tensor in zip(self._frozen_positions, self.frozen, frozen, strict=True)
        }
        snapshot = Snapshot(frozen, lambda: bindings.pop(key, None))
        executable = self.compiled.bind(memory)
        bindings[key] = snapshot, executable
        return executable

    def _borrowed(self, tensor: torch.Tensor, spec: Spec) -> Any:
        """A frozen tensor's buffer. It need not keep the tensor alive, since every call passes the tensor again."""
        if self.place.on_stream:
            flat = _flat(_aligned(with_layout(tensor.data, spec, self.place.memory), spec), spec)
            return DeviceMemory(flat.data_ptr(), flat.nbytes, None if flat.data_ptr() == tensor.data_ptr() else flat)
        array = on_host(tensor, spec)
        if not array.size or array.ctypes.data != tensor.data_ptr():
            return array
        return np.ndarray(array.shape, array.dtype, (ctypes.c_char * array.nbytes).from_address(array.ctypes.data))  # type: ignore[arg-type]


class SegmentedPiece(CompiledPiece):
    """A piece in which data decides sizes. Its tensors are on the host, and it updates none."""

    def at(self, sizes: Sequence[int]) -> CompiledPiece:
        sized = copy.copy(self)
        sized.specs, sized.sizes = {node: spec.at(sizes) for node, spec in self.specs.items()}, sizes
        return sized

    def decide(self, values: Mapping[fx.Node, Any]) -> tuple[list[torch.Tensor], Values]:
        """Like `run_anywhere`. It also gives the values of all symbols."""
        variable = [with_layout(values[node], self.specs[node], HOST) for node in self.variable]
        frozen = [values[node] for node in self.frozen]
        executable = self.bound(frozen, tuple(map(torch.Tensor.stride, frozen)))
        arrays, sizes = segmented.run(
            executable, self.compiled.summary, list(map(_address, variable)), self.sizes, None
        )
        specs = (spec.at(sizes) for _, spec in self.outputs)
        return [adopted(x).as_strided_(spec.shape, spec.strides) for x, spec in zip(arrays, specs, strict=True)], sizes


def on_host(tensor: torch.Tensor, spec: Spec) -> Array:
    """The buffer that a piece reads for `tensor`, shared if it can be."""
    # Unlike `numpy`, DLPack leaves the storage free to grow.
    flat = _flat(with_layout(tensor.data, spec, HOST), spec)
    return np.from_dlpack(flat.view(torch.uint8)).view(spec.dtype.numpy).reshape(spec.memory_shape)


def with_layout(tensor: torch.Tensor, spec: Spec, device: torch.device) -> torch.Tensor:
    """`tensor` as `spec` describes it, copied if need be. Eager does not always give the traced strides or dtype."""
    if tensor.shape != spec.shape:
        raise ShapeError(f"a tensor has shape {tuple(tensor.shape)}, but was traced with shape {spec.shape}")
    if tensor.dtype is TORCH_DTYPES[spec.dtype] and tensor.device == device:
        steps = zip(tensor.stride(), spec.strides, spec.shape, strict=True)
        if tensor.stride() == spec.strides or all(found == wanted or size == 1 for found, wanted, size in steps):
            return tensor
    return _copied(tensor, spec, device)


def _copied(tensor: torch.Tensor, spec: Spec, device: torch.device) -> torch.Tensor:
    # A dim with stride 0 is written once, since PyTorch refuses a copy into overlapping memory.
    made, once = spec.empty(device), tuple(slice(None) if step else slice(1) for step in spec.strides)
    made[once] = tensor.detach()[once]
    return made


def _aligned(tensor: torch.Tensor, spec: Spec) -> torch.Tensor:
    return _copied(tensor, spec, tensor.device) if tensor.data_ptr() % _CUDA_ALIGNMENT else tensor


def _flat(tensor: torch.Tensor, spec: Spec) -> torch.Tensor:
    return tensor.as_strided((prod(spec.memory_shape),), (1,))
