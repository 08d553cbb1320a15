"""Turns commands into the launches of the CUDA driver, singly or as a graph. driver.py and streams.py use it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from cuda.bindings import driver

from satura.runtime.cuda.status import checked
from satura.runtime.cuda.tensor_maps import EncodedMap
from satura.runtime.gpu.queue import Command, Copy, Dispatch, Range

if TYPE_CHECKING:
    from satura.runtime.cuda.driver import CudaQueue

_GRAPH_KERNELS = 4  # With fewer kernels than this, separate launches are faster than a graph.
_GRID = ("gridDimX", "gridDimY", "gridDimZ", "blockDimX", "blockDimY", "blockDimZ", "sharedMemBytes")


@dataclass(eq=False)
class Buffer:
    address: int


def address_of(span: Range) -> int:
    return int(span.buffer.address + span.offset)


class _Kernel:
    """A dispatch as the driver takes it: an array of pointers, one to the value of each parameter."""

    def __init__(self, function: Any, dispatch: Dispatch, overlaps: bool) -> None:
        self._dispatch, self._function, self.overlaps = dispatch, function, overlaps
        self._values = np.zeros(len(dispatch.bindings), np.uint64)
        self._maps = [(binding, EncodedMap(described)) for binding, described in dispatch.maps]
        values = (self._values.ctypes.data + 8 * number for number in range(len(self._values)))
        self._pointers = np.array([*values, *(encoded.address for _, encoded in self._maps)], np.uint64)
        self._parameters = self._pointers.ctypes.data
        self._grid = dispatch.groups, 1, 1, dispatch.threads, 1, 1, dispatch.shared
        self.node, self._config = driver.CUDA_KERNEL_NODE_PARAMS(), driver.CUlaunchConfig()
        for field, value in zip(_GRID, self._grid, strict=True):
            setattr(self.node, field, value)
            setattr(self._config, field, value)
        self.node.func, self.node.kernelParams = function, self._parameters
        if overlaps:
            early = driver.CUlaunchAttribute()
            early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            self._config.attrs, self._config.numAttrs = [early], 1
        for number, span in enumerate(dispatch.bindings):
            if span.buffer.address:  # The others are yet to be pointed at the caller's memory.
                self.bind(number, address_of(span))

    def bind(self, number: int, address: int) -> None:
        self._values[number] = address
        for binding, encoded in self._maps:
            if binding == number:
                encoded.point_at(address)

    def launch(self, stream: Any) -> None:
        if self.overlaps:
            self._config.hStream = stream
            checked(driver.cuLaunchKernelEx(self._config, self._function, self._parameters, 0))
        elif self._dispatch.cooperative:  # Its one parameter is all of the values, where the first pointer points.
            checked(driver.cuLaunchCooperativeKernel(self._function, *self._grid, stream, self._parameters))
        else:
            checked(driver.cuLaunchKernel(self._function, *self._grid, stream, self._parameters, 0))


class Recording:
    """Commands that can be launched again and again, as one graph where that pays. The context must be current.

    The driver copies a kernel's parameters at each launch, so a buffer may move while earlier launches are in flight.
    """

    def __init__(self, queue: CudaQueue, commands: Sequence[Command]) -> None:
        self._queue, self._commands = queue, commands  # The commands keep their buffers allocated.
        with queue.current():
            self._steps = [
                x if isinstance(x, Copy) else _Kernel(queue.function(x), x, x.overlaps and queue.can_overlap)
                for x in commands
            ]
        self._uses: dict[object, list[tuple[_Kernel, int, int]]] = {}
        for step, command in zip(self._steps, commands, strict=True):
            if isinstance(step, _Kernel) and isinstance(command, Dispatch):
                for number, span in enumerate(command.bindings):
                    self._uses.setdefault(span.buffer, []).append((step, number, span.offset))
        # Copies come only with kernels of hundreds of parameters, which are too rare to need a graph.
        self.is_graph = len(commands) >= _GRAPH_KERNELS and not any(
            isinstance(x, Copy) or x.cooperative for x in commands
        )
        self._graph: Any = None
        self._nodes: dict[_Kernel, Any] = {}
        self._stale: set[_Kernel] = set()

    def move(self, buffer: Buffer, address: int) -> None:
        """Make later launches use another address for a buffer."""
        buffer.address = address
        for kernel, number, offset in self._uses.get(buffer, ()):
            kernel.bind(number, address + offset)
            self._stale.add(kernel)

    def launch(self, stream: Any) -> None:
        if not self.is_graph:
            self.launch_singly(stream)
            return
        if self._graph is None:
            with self._queue.current():  # Making a graph must not disturb another thread's capture.
                self._graph = self._instantiate()
        else:
            for kernel in self._stale:
                checked(driver.cuGraphExecKernelNodeSetParams(self._graph, self._nodes[kernel], kernel.node))
        self._stale.clear()
        checked(driver.cuGraphLaunch(self._graph, stream))

    def launch_singly(self, stream: Any) -> None:
        for step in self._steps:
            if isinstance(step, Copy):
                target, source = address_of(step.target), address_of(step.source)
                checked(driver.cuMemcpyDtoDAsync(target, source, step.source.nbytes, stream))
            else:
                step.launch(stream)

    def _instantiate(self) -> Any:
        graph = checked(driver.cuGraphCreate(0))
        self._queue.release_with(self, driver.cuGraphDestroy, graph)  # Updates name its nodes, so it has to stay.
        before: list[Any] = []
        for kernel in self._steps:
            assert isinstance(kernel, _Kernel)
            whole = [] if kernel.overlaps else before
            node = self._nodes[kernel] = checked(driver.cuGraphAddKernelNode(graph, whole, len(whole), kernel.node))
            if kernel.overlaps and before:
                _start_early(graph, before[0], node)
            before = [node]
        executable = checked(driver.cuGraphInstantiate(graph, 0))
        self._queue.release_with(self, driver.cuGraphExecDestroy, executable)
        return executable


def _start_early(graph: Any, earlier: Any, later: Any) -> None:
    """Let a kernel start as soon as the one before it allows. It then waits for that one by itself."""
    edge = driver.CUgraphEdgeData()
    edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    edge.type = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
    add = getattr(driver, "cuGraphAddDependencies_v2", driver.cuGraphAddDependencies)  # its name in CUDA 12
    checked(add(graph, [earlier], [later], [edge], 1))
