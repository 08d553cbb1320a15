"""Stands in for PyObjC's Metal and objc modules, with Metal's documented rules as assertions.

It has only selectors that Metal has. Work runs on the emulator, and not before something waits for it.
"""

# ruff: noqa: N802 (the names are Apple's)

import contextlib
import threading
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from satura.codegen.gpu.prelude import prelude
from satura.errors import DeviceError, ToolchainError
from satura.plan.plan import Library
from satura.runtime import emulator
from satura.runtime.gpu.queue import Copy, Dispatch, Range

MTLGPUFamilyApple7 = 1007
MTLResourceStorageModeShared = 0
MTLCommandBufferStatusError = 5
MTLPipelineOptionNone = 0
COMPLETED = 4
__version__ = "13.0"

_thread = threading.local()
_emulator = emulator.EmulatedQueue()
devices = []


class MTLSize(NamedTuple):
    width: int
    height: int
    depth: int


@contextlib.contextmanager
def autorelease_pool():
    _thread.pools = getattr(_thread, "pools", 0) + 1
    try:
        yield
    finally:
        _thread.pools -= 1


def _autoreleased(value):
    assert getattr(_thread, "pools", 0), "an object leaks, since there is no autorelease pool"
    return value


def _error(text):
    return _autoreleased(SimpleNamespace(localizedDescription=lambda: text))


def MTLCopyAllDevices():
    return devices


class _Allocated:
    @classmethod
    def alloc(cls):
        return SimpleNamespace(init=cls)


class MTLCompileOptions(_Allocated):
    fast = True

    def setFastMathEnabled_(self, value):
        self.fast = value


class MTLComputePipelineDescriptor(_Allocated):
    threads = 16  # what a kernel with very many registers might get

    def setComputeFunction_(self, function):
        self.function = function

    def setMaxTotalThreadsPerThreadgroup_(self, threads):
        self.threads = threads


class Buffer:
    def __init__(self, length):
        self.memory, self.size = _emulator.allocate(length), length

    def length(self):
        return self.size

    def contents(self):
        return SimpleNamespace(as_buffer=lambda count: self.memory.data[:count].data)

    def rest(self, offset):
        assert 0 <= offset < self.size
        return Range(self.memory, offset, self.size - offset)


class Device:
    def __init__(self, family=1008):
        self.family, self.committed = family, []

    def supportsFamily_(self, family):
        return 1001 <= family <= self.family < 2000

    def name(self):
        return _autoreleased("Apple M9")

    def maxThreadsPerThreadgroup(self):
        return MTLSize(1024, 1024, 1024)

    def maxThreadgroupMemoryLength(self):
        return 32768

    def maxBufferLength(self):
        return 1 << 28

    def newCommandQueue(self):
        return SimpleNamespace(commandBuffer=lambda: _autoreleased(CommandBuffer(self)))

    def newBufferWithLength_options_(self, length, options):
        assert options == MTLResourceStorageModeShared
        return Buffer(length) if 0 < length <= self.maxBufferLength() else None

    def newLibraryWithSource_options_error_(self, text, options, error):
        assert error is None
        assert options.fast is False
        assert text.startswith(prelude("metal"))
        source = text.removeprefix(prelude("metal"))
        try:
            library = Library(source, emulator.build(source, "metal"))
        except ToolchainError as failure:
            return None, _error(str(failure))
        return SimpleNamespace(newFunctionWithName_=lambda x: (library, x) if f"void {x}(" in source else None), None

    def newComputePipelineStateWithDescriptor_options_reflection_error_(self, descriptor, options, reflection, error):
        assert (options, reflection, error) == (MTLPipelineOptionNone, None, None)
        threads = descriptor.threads
        return SimpleNamespace(function=descriptor.function, maxTotalThreadsPerThreadgroup=lambda: threads), None


class CommandBuffer:
    def __init__(self, device):
        self.device, self.commands, self.encoder = device, [], None
        self.state, self.failure = 0, None

    def _open(self, kind):
        assert self.encoder is None, "the last encoder has not ended"
        assert self not in self.device.committed
        self.encoder = kind(self)
        return _autoreleased(self.encoder)

    def computeCommandEncoder(self):
        return self._open(ComputeEncoder)

    def blitCommandEncoder(self):
        return self._open(BlitEncoder)

    def commit(self):
        assert self.encoder is None
        assert self not in self.device.committed, "a command buffer runs only once"
        self.device.committed.append(self)

    def waitUntilCompleted(self):
        for buffer in self.device.committed[: self.device.committed.index(self) + 1]:
            if not buffer.state:
                try:
                    _emulator.record(buffer.commands)()
                    buffer.state = COMPLETED
                except DeviceError as failure:
                    buffer.state, buffer.failure = MTLCommandBufferStatusError, str(failure)

    def status(self):
        return self.state

    def error(self):
        return self.failure and _error(self.failure)

    def GPUStartTime(self):
        return 100.0 if self.state else 0.0

    def GPUEndTime(self):
        """Each command takes 10 microseconds."""
        return 100.0 + 1e-5 * len(self.commands) if self.state else 0.0


class _Encoder:
    def __init__(self, buffer):
        self.buffer = buffer

    def endEncoding(self):
        assert self.buffer.encoder is self
        self.buffer.encoder = None

    def _add(self, command):
        assert self.buffer.encoder is self
        self.buffer.commands.append(command)


class BlitEncoder(_Encoder):
    def copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size_(self, source, start, target, offset, size):
        assert start % 4 == offset % 4 == size % 4 == 0
        self._add(Copy(Range(source.memory, start, size), Range(target.memory, offset, size)))


class ComputeEncoder(_Encoder):
    def __init__(self, buffer):
        super().__init__(buffer)
        self.bound = {}

    def setComputePipelineState_(self, pipeline):
        self.pipeline = pipeline

    def setBuffer_offset_atIndex_(self, buffer, offset, index):
        assert 0 <= index < 31
        self.bound[index] = buffer.rest(offset)

    def setBytes_length_atIndex_(self, data, length, index):
        assert 0 <= index < 31
        assert length == len(data) <= 4096
        self.bound[index] = Range(SimpleNamespace(data=np.frombuffer(data, np.uint8)), 0, length)

    def setThreadgroupMemoryLength_atIndex_(self, length, index):
        assert index == length % 16 == 0 < length <= 32768
        self.shared = length

    def dispatchThreadgroups_threadsPerThreadgroup_(self, groups, threads):
        assert isinstance(groups, MTLSize)
        assert isinstance(threads, MTLSize)
        assert groups[1:] == threads[1:] == (1, 1)
        assert groups.width > 0
        assert threads.width <= self.pipeline.maxTotalThreadsPerThreadgroup()
        library, name = self.pipeline.function
        count = library.source.partition(f"void {name}(")[2].partition("{")[0].count("[[buffer(")
        bindings = tuple(self.bound[index] for index in range(count))
        self._add(Dispatch(library, name, bindings, groups.width, threads.width, self.shared))
        self.bound = {}  # Metal would keep them, but a kernel must not depend on the one before.
