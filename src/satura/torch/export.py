"""`satura.compile` of an `nn.Module` or an `ExportedProgram`: `api.py` passes one, and gets a `CompiledModule`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from satura.compiler import arrays, saved
from satura.errors import ShapeError, UnsupportedError
from satura.frontends.torch.exported import functional_graph
from satura.options import Options
from satura.torch import saving
from satura.torch.runner import AtenRunner


class CompiledModule:
    """An exported module, which takes any kind of array and follows its weights as they change."""

    def __init__(
        self,
        program: torch.nn.Module | ExportedProgram,
        examples: Sequence[Any],
        options: Options,
        further: Sequence[Sequence[Any]] = (),
    ) -> None:
        own = program.example_inputs if isinstance(program, ExportedProgram) else None
        exported = (*own[0], *own[1].values()) if own else ()
        examples = tuple(examples) or exported
        self._structure, self._paths = pytree.tree_structure(examples), _dict_paths(exported or examples)
        leaves = _leaves(examples, self._paths)
        inputs = [_tensor(leaf, position) for position, leaf in enumerate(leaves)]
        self._source = source = functional_graph(program, pytree.tree_unflatten(inputs, self._structure))
        source.check(inputs)
        self.program = program
        weights = source.weights()
        read_only = [n for n in range(len(weights)) if n not in source.written]
        self._runner = AtenRunner(source.module, options, read_only if options.freeze else ())
        self._runner.further = [[*weights, *self._inputs(tuple(x))[1]] for x in further]
        self._latest = self._runner.specialise([*weights, *inputs])
        self._written = [n - len(weights) for n in source.written if n >= len(weights)]  # Positions among the inputs.

    def _inputs(self, given: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
        """The leaves as they were given, and as checked tensors."""
        arrays.check_count(len(given), self._structure.num_children)
        leaves = _leaves(given, self._paths)
        inputs = [_tensor(leaf, position) for position, leaf in enumerate(leaves)]
        self._source.check(inputs)
        return leaves, inputs

    def __call__(self, *given: Any) -> Any:
        leaves, inputs = self._inputs(given)
        self._check_memory(leaves)
        args = [*self._source.weights(), *inputs]
        self._latest = sized = self._runner.specialise(args)  # It changes once the weights are trained.
        results = sized.interpret(args)
        for position in self._written:
            if not isinstance(leaves[position], torch.Tensor):
                target, value = (arrays.to_numpy(side[position], position) for side in (leaves, inputs))
                if not np.may_share_memory(target, value):
                    target[...] = value
        first = next(filter(arrays.is_array, leaves), None)
        if first is not None and not isinstance(first, torch.Tensor):
            convert = arrays.converter_like(first)
            results = [convert(arrays.to_numpy(x.cpu(), 0)) if isinstance(x, torch.Tensor) else x for x in results]
        return pytree.tree_unflatten(results, self._source.results)

    def explain(self) -> str:
        return self._latest.explain()

    def weights(self) -> list[torch.Tensor]:
        return self._source.weights()

    def original(self, given: Sequence[Any]) -> Callable[[], Any]:
        """The same call in eager PyTorch, for `satura.profile`."""
        leaves = _leaves(tuple(given), self._paths)
        inputs = pytree.tree_unflatten([_tensor(leaf, at) for at, leaf in enumerate(leaves)], self._structure)
        if isinstance(self.program, torch.nn.Module):
            return torch.no_grad()(partial(self.program, *inputs))
        args, kwargs = pytree.tree_unflatten(pytree.tree_leaves(inputs), self.program.call_spec.in_spec)
        return torch.no_grad()(partial(self.program.module(), *args, **kwargs))

    def save(self, path: saved.Path) -> None:
        if self._source.written:
            raise UnsupportedError("the program cannot be saved, because it writes to its inputs or buffers")
        latest = self._latest
        saving.save(path, latest.of(latest.variant.unceded or latest.variant), self._source)

    def _check_memory(self, leaves: Sequence[Any]) -> None:
        if not self._runner.uses_as_strided and not self._source.written:
            return
        given = [_memory(leaf, position) for position, leaf in enumerate(leaves)]
        for x in given if self._runner.uses_as_strided else ():
            if x is not None and not (x.flags.c_contiguous if isinstance(x, np.ndarray) else x.is_contiguous()):
                raise UnsupportedError("the program uses as_strided, so its inputs must be contiguous")
        for position in self._written:
            if isinstance(given[position], np.ndarray) and not given[position].flags.writeable:
                raise UnsupportedError(f"input {position} is written to, but is read-only")
        weights = self._source.weights()
        buffers = [_memory(weights[n], n) for n in self._source.written if n < len(weights)]
        _check_apart([*given, *buffers], {*self._written, *range(len(given), len(given) + len(buffers))})


def _dict_paths(inputs: tuple[Any, ...]) -> list[pytree.KeyPath]:
    """The path to each leaf, or no paths at all if the inputs hold no dict."""
    paths = [path for path, _ in pytree.tree_flatten_with_path(inputs)[0]]
    return paths if any(isinstance(key, pytree.MappingKey) for path in paths for key in path) else []


def _leaves(inputs: tuple[Any, ...], paths: Sequence[pytree.KeyPath]) -> list[Any]:
    """The leaves in the order of the graph's arguments, which need not be that of a dict's entries."""
    if not paths:
        return pytree.tree_leaves(inputs)
    found = dict(pytree.tree_flatten_with_path(inputs)[0])
    if found.keys() != set(paths):
        wanted, given = (", ".join(map(pytree.keystr, side)) for side in (paths, found))
        raise ShapeError(f"the program takes the inputs {wanted}, but was given {given}")
    return [found[path] for path in paths]


def _tensor(leaf: Any, position: int) -> Any:
    if isinstance(leaf, torch.Tensor):
        if not leaf.is_cpu and not leaf.is_cuda:
            raise UnsupportedError(f"input {position} is on {leaf.device}, and not on the CPU or a CUDA device")
        return leaf.detach().resolve_neg()
    if not arrays.is_array(leaf):
        return leaf
    array = arrays.to_numpy(leaf, position)
    array = arrays.dense(array, array.dtype.newbyteorder("="))
    return arrays.to_torch(array if array.flags.writeable else array.copy())


def _memory(leaf: Any, position: int) -> Any:
    """The caller's own memory for an input, as a NumPy array or a CUDA tensor. None if it is no array."""
    if not arrays.is_array(leaf):
        return None
    return leaf if getattr(leaf, "is_cuda", False) else arrays.to_numpy(leaf, position)


def _check_apart(memories: Sequence[Any], written: Collection[int]) -> None:
    """Raise if an array that is written to overlaps another, since export assumes that none does."""
    spans = defaultdict(list)
    for n, x in enumerate(memories):
        if x is not None and 0 not in x.shape:
            spans[x.device].append((*_span(x), n))
    for found in spans.values():
        reaching: list[tuple[int, int]] = []
        for start, end, n in sorted(found):
            reaching = [(stop, other) for stop, other in reaching if stop > start]
            for _, other in reaching:
                x, y = memories[n], memories[other]
                if (n in written or other in written) and (isinstance(x, torch.Tensor) or np.shares_memory(x, y)):
                    raise UnsupportedError(f"input {min(n, other)} overlaps another or a buffer, and one is written to")
            reaching.append((end, n))


def _span(x: Any) -> tuple[int, int]:
    if isinstance(x, np.ndarray):
        return np.lib.array_utils.byte_bounds(x)
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize
