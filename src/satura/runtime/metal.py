"""The Metal queue: it compiles source and runs commands on Apple silicon, through PyObjC. `gpu.devices` opens it."""

import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import Metal
import numpy as np
import objc

from satura.codegen.gpu.prelude import prelude
from satura.errors import DeviceError
from satura.runtime.gpu.queue import Bytes, Command, Copy, Dispatch, Range, whole_words
from satura.targets.device import Device, described

_SHARED_UNIT = 16  # Metal takes threadgroup memory in multiples of it.
_FREEING_PYOBJC = 13  # Earlier releases retain the result of every `new...` method once too often.


@dataclass(frozen=True)
class _Bound:
    pipeline: Any
    dispatch: Dispatch


@functools.cache
def open_queue() -> "MetalQueue":
    # We only warn of the leak, since releasing the objects ourselves would crash wherever PyObjC counts correctly.
    if int(objc.__version__.split(".")[0]) < _FREEING_PYOBJC:
        message = f"PyObjC {objc.__version__} never frees Metal's buffers: run `pip install --upgrade 'satura[metal]'`"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    with objc.autorelease_pool():
        # The default device would need CoreGraphics to be loaded. Apple7, the M1's family, brought SIMD-group matrices.
        devices = [device for device in Metal.MTLCopyAllDevices() if device.supportsFamily_(Metal.MTLGPUFamilyApple7)]
        if not devices:
            raise DeviceError(
                "Metal needs a Mac with Apple silicon; on other GPUs, install 'satura[webgpu]' for WebGPU"
            )
        return MetalQueue(devices[0])


class MetalQueue:
    """Buffers are in memory that the CPU shares, so a transfer is a wait and a copy."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._queue = _made(device.newCommandQueue(), "a command queue")
        self._pending: list[Any] = []
        self._lock = threading.Lock()
        self._library = functools.lru_cache(16)(self._new_library)
        self._pipeline = functools.lru_cache(256)(self._new_pipeline)

    def describe(self) -> Device:
        """Metal does not tell the number of cores, nor any rate."""
        model = described("m2")
        assert model.gpu
        with objc.autorelease_pool():
            gpu = replace(
                model.gpu,
                group_threads=int(self._device.maxThreadsPerThreadgroup().width),
                group_shared=int(self._device.maxThreadgroupMemoryLength()),
                tensor_bytes=int(self._device.maxBufferLength()),
            )
            return replace(model, name=str(self._device.name()), gpu=gpu)

    def allocate(self, nbytes: int) -> Any:
        length = whole_words(max(nbytes, 1))
        with objc.autorelease_pool():
            buffer = self._device.newBufferWithLength_options_(length, Metal.MTLResourceStorageModeShared)
        return _made(buffer, f"a buffer of {length} bytes")

    def upload(self, target: Range, data: Bytes) -> None:
        with objc.autorelease_pool():
            self._wait()
            _contents(target, data.size)[:] = data

    def download(self, source: Range, data: Bytes) -> None:
        with objc.autorelease_pool():
            self._wait()
            data[:] = _contents(source, data.size)

    def record(self, commands: Sequence[Command]) -> Callable[[], None]:
        steps = self._steps(commands)

        def submit() -> None:
            with objc.autorelease_pool():
                self._commit(steps)

        return submit

    def timer(self, commands: Sequence[Command], before: Sequence[Command]) -> Callable[[], float]:
        steps, preparation = self._steps(commands), self._steps(before)

        def timer() -> float:
            with objc.autorelease_pool():
                self._commit(preparation)
                self._wait()  # Command buffers that touch different memory may overlap.
                buffer = self._commit(steps)
                self._wait()
                return float(buffer.GPUEndTime() - buffer.GPUStartTime())

        return timer

    def _steps(self, commands: Sequence[Command]) -> list[_Bound | Copy]:
        with objc.autorelease_pool():
            return [
                x if isinstance(x, Copy) else _Bound(self._pipeline(x.library.source, x.name, x.threads), x)
                for x in commands
            ]

    def _commit(self, steps: Sequence[_Bound | Copy]) -> Any:
        """Submit one command buffer. Metal orders encoders that touch the same buffer, and the dispatches in each."""
        buffer = _made(self._queue.commandBuffer(), "a command buffer")
        for kind, run in itertools.groupby(steps, type):
            encoder = buffer.blitCommandEncoder() if kind is Copy else buffer.computeCommandEncoder()
            try:
                for step in run:
                    _encode(encoder, step)
            finally:
                encoder.endEncoding()  # Metal aborts if an encoder is let go without it.
        with self._lock:
            buffer.commit()
            self._pending.append(buffer)
        return buffer

    def _wait(self) -> None:
        with self._lock:
            pending, self._pending = self._pending, []
            for buffer in pending:
                buffer.waitUntilCompleted()
        for buffer in pending:
            if buffer.status() == Metal.MTLCommandBufferStatusError:
                raise DeviceError(f"Metal failed to run a call: {_message(buffer.error())}")

    def _new_library(self, source: str) -> Any:
        options = Metal.MTLCompileOptions.alloc().init()
        options.setFastMathEnabled_(False)  # From macOS 15 on, this sets the safe mode and the precise functions.
        library, error = self._device.newLibraryWithSource_options_error_(prelude("metal") + source, options, None)
        return _made(library, "a library", error)

    def _new_pipeline(self, source: str, name: str, threads: int) -> Any:
        descriptor = Metal.MTLComputePipelineDescriptor.alloc().init()
        descriptor.setComputeFunction_(_made(self._library(source).newFunctionWithName_(name), f"the kernel {name}"))
        # Otherwise a kernel with many registers may be built for smaller groups than it is launched with.
        descriptor.setMaxTotalThreadsPerThreadgroup_(threads)
        pipeline, *_, error = self._device.newComputePipelineStateWithDescriptor_options_reflection_error_(
            descriptor, Metal.MTLPipelineOptionNone, None, None
        )
        most = _made(pipeline, f"a pipeline for {name}", error).maxTotalThreadsPerThreadgroup()
        if most < threads:
            raise DeviceError(f"Metal runs {name} in groups of at most {most} threads, and it needs {threads}")
        return pipeline


def _encode(encoder: Any, step: _Bound | Copy) -> None:
    match step:
        case Copy(source, target):
            encoder.copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size_(
                source.buffer, source.offset, target.buffer, target.offset, whole_words(source.nbytes)
            )
        case _Bound(pipeline, dispatch):
            encoder.setComputePipelineState_(pipeline)
            for number, span in enumerate(dispatch.bindings):
                encoder.setBuffer_offset_atIndex_(span.buffer, span.offset, number)
            if sizes := np.array(dispatch.sizes, np.int64).tobytes():
                encoder.setBytes_length_atIndex_(sizes, len(sizes), len(dispatch.bindings))
            # Every kernel has the parameter, and Metal's validation wants memory behind it.
            encoder.setThreadgroupMemoryLength_atIndex_(max(1, -(-dispatch.shared // _SHARED_UNIT)) * _SHARED_UNIT, 0)
            groups, threads = Metal.MTLSize(dispatch.groups, 1, 1), Metal.MTLSize(dispatch.threads, 1, 1)
            encoder.dispatchThreadgroups_threadsPerThreadgroup_(groups, threads)


def _contents(span: Range, nbytes: int) -> Bytes:
    return np.frombuffer(span.buffer.contents().as_buffer(span.buffer.length()), np.uint8, nbytes, span.offset)


def _made(result: Any, what: str, error: Any = None) -> Any:
    if result is None:
        raise DeviceError(f"Metal could not make {what}" + (f": {_message(error)}" if error is not None else ""))
    return result


def _message(error: Any) -> str:
    return str(error.localizedDescription())[:4000]
