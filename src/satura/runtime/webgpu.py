"""The WebGPU queue: it compiles WGSL and runs commands, through wgpu. `gpu.devices` opens it."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import wgpu  # type: ignore[import-untyped]

from satura.codegen.gpu.prelude import wgsl_prelude
from satura.codegen.gpu.wgsl import GRID_WIDTH, MOST_SYMBOLS
from satura.errors import DeviceError
from satura.plan.plan import Library
from satura.runtime import webgpu_features as features
from satura.runtime.gpu.queue import Bytes, Command, Copy, Dispatch, Range, new_range, whole_words
from satura.runtime.gpu.timing import host_seconds
from satura.targets.device import Device, described
from satura.targets.host import host

_LLVMPIPE_TURNS = 65535  # llvmpipe ends any loop once all loops of an invocation have made this many turns together.
_LARGEST_TENSOR = 2**31 - 4  # Kernels index with i32.
_ADVICE = (
    "Install a Vulkan, Metal or Direct3D 12 driver for the GPU. On Debian and Ubuntu, "
    "`apt install mesa-vulkan-drivers` has some, and one that runs on the CPU."
)


@dataclass(frozen=True)
class _Bound:
    """A dispatch, with the objects that WebGPU wants for it."""

    pipeline: Any
    groups: tuple[Any, Any]
    grid: tuple[int, int]


@functools.cache
def open_queue() -> "WebGpuQueue":
    try:
        with _no_complaint_of_displays():
            adapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except (RuntimeError, ValueError) as error:
        raise DeviceError(f"there is no WebGPU adapter ({error}). {_ADVICE}") from error
    return WebGpuQueue(adapter)


@contextlib.contextmanager
def _no_complaint_of_displays() -> Iterator[None]:
    """Mesa looks for a Wayland display, which prints an error if this variable is unset, as in a container."""
    unset = "XDG_RUNTIME_DIR" not in os.environ
    os.environ.setdefault("XDG_RUNTIME_DIR", os.devnull)
    try:
        yield
    finally:
        if unset:
            del os.environ["XDG_RUNTIME_DIR"]


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError) as error:
        raise DeviceError(f"WebGPU failed: {str(error)[:4000]}") from error


def _tick_seconds(device: Any) -> float:
    """The unit of the device's timestamps, or 0 if it has none or this release of wgpu cannot tell their unit."""
    if "timestamp-query" not in device.features:
        return 0.0
    try:
        # Unlike a browser, wgpu leaves timestamps in the device's ticks, and only its C library knows their length.
        from wgpu.backends.wgpu_native._ffi import lib  # type: ignore[import-untyped]

        return float(lib.wgpuQueueGetTimestampPeriod(device.queue._internal)) / 1e9
    except (ImportError, AttributeError):
        return 0.0


class WebGpuQueue:
    def __init__(self, adapter: Any, limits: dict[str, int] | None = None) -> None:
        """The device has the adapter's own limits, but for those that `limits` lowers."""
        self._info = adapter.info
        with _reported():
            self._device = adapter.request_device_sync(
                required_features=list({"timestamp-query", "subgroup"} & set(adapter.features)),
                required_limits=adapter.limits | (limits or {}),
            )
        # The prelude needs zeros that the shader compiler cannot fold, in bind group 1. New buffers start as zeros.
        self._zeros = Range(self._device.create_buffer(size=16, usage=wgpu.BufferUsage.UNIFORM), 0, 16)
        self._uniform_layout = self._layout(2, "uniform")
        self._uniforms = functools.lru_cache(256)(self._new_uniforms)
        self._storage_layout = functools.cache(lambda count: self._layout(count, "storage"))
        self._module = functools.lru_cache(16)(self._new_module)
        self._pipeline = functools.lru_cache(256)(self._new_pipeline)

    def describe(self) -> Device:
        model, limits = described("webgpu"), self._device.limits
        assert model.gpu
        threads = min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"])
        shared = limits["max-compute-workgroup-storage-size"]
        largest = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], _LARGEST_TENSOR)
        gpu = replace(
            model.gpu,
            group_threads=min(threads, model.gpu.core_threads),
            group_shared=shared,
            core_shared=max(shared, model.gpu.core_shared),
            bindings=min(limits["max-storage-buffers-per-shader-stage"], limits["max-bindings-per-bind-group"]),
            tensor_bytes=largest // 4 * 4,
            shuffles=bool(self._shuffle_bits),
            lane_bits=self._shuffle_bits,
            loop_turns=_LLVMPIPE_TURNS if "llvmpipe" in self._info["device"] else 0,
        )
        name = f"{self._info['device']} through {self._info['backend_type']}"
        if self._info["adapter_type"] == "CPU":
            return replace(model, name=f"{name}, in software on the CPU", cores=host().cores, gpu=gpu)
        return replace(model, name=name, gpu=gpu)

    def allocate(self, nbytes: int) -> Any:
        usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
        with _reported():
            return self._device.create_buffer(size=whole_words(max(nbytes, 1)), usage=usage)

    def upload(self, target: Range, data: Bytes) -> None:
        whole = data.size // 4 * 4
        with _reported():
            if whole:
                self._device.queue.write_buffer(target.buffer, target.offset, data[:whole])
            if whole < data.size:
                last = np.pad(data[whole:], (0, whole + 4 - data.size))
                self._device.queue.write_buffer(target.buffer, target.offset + whole, last)

    def download(self, source: Range, data: Bytes) -> None:
        if data.size:
            with _reported():
                words = self._device.queue.read_buffer(source.buffer, source.offset, whole_words(data.size))
            data[:] = np.frombuffer(words, np.uint8, data.size)

    def record(self, commands: Sequence[Command]) -> Callable[[], None]:
        steps = self._steps(commands)

        def submit() -> None:
            with _reported():
                self._device.queue.submit([self._encode(steps).finish()])

        return submit

    def timer(self, commands: Sequence[Command], before: Sequence[Command]) -> Callable[[], float]:
        """It uses the device's timestamps if there are any, and else the host's clock. No read-back is timed."""
        steps, prepare, tick = self._steps(commands), self.record(before), _tick_seconds(self._device)
        measure = self._device_timer(steps, tick) if tick else functools.partial(self._host_seconds, steps)

        def timer() -> float:
            prepare()
            with _reported():
                self._device.queue.on_submitted_work_done_sync()  # Work on different buffers may overlap.
                return measure()

        return timer

    def _device_timer(self, steps: Sequence[_Bound | Copy], tick: float) -> Callable[[], float]:
        with _reported():
            stamps = self._device.create_query_set(type="timestamp", count=2)
            ticks = self._device.create_buffer(
                size=16, usage=wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
            )

        def timer() -> float:
            queue, resolver = self._device.queue, self._device.create_command_encoder()
            queue.submit([self._encode(steps, stamps).finish()])
            queue.on_submitted_work_done_sync()
            resolver.resolve_query_set(stamps, 0, 2, ticks, 0)
            queue.submit([resolver.finish()])
            start, end = np.frombuffer(queue.read_buffer(ticks), np.uint64).tolist()
            return float(end - start) * tick

        return timer

    def _host_seconds(self, steps: Sequence[_Bound | Copy]) -> float:
        queue, encoded = self._device.queue, self._encode(steps).finish()
        return host_seconds(lambda: (queue.submit([encoded]), queue.on_submitted_work_done_sync()))

    def _steps(self, commands: Sequence[Command]) -> list[_Bound | Copy]:
        with _reported():
            return [command if isinstance(command, Copy) else self._bind(command) for command in commands]

    def _bind(self, dispatch: Dispatch) -> _Bound:
        count = len(dispatch.bindings)
        pipeline = self._pipeline(dispatch.library.source, dispatch.name, count)
        grid = min(dispatch.groups, GRID_WIDTH), -(-dispatch.groups // GRID_WIDTH)
        storage = self._group(self._storage_layout(count), dispatch.bindings)
        return _Bound(pipeline, (storage, self._uniforms(dispatch.sizes)), grid)

    def _new_uniforms(self, sizes: tuple[int, ...]) -> Any:
        data = np.pad(np.array(sizes, np.int32), (0, MOST_SYMBOLS - len(sizes)))
        values = self._device.create_buffer_with_data(data=data, usage=wgpu.BufferUsage.UNIFORM)
        return self._group(self._uniform_layout, [self._zeros, Range(values, 0, data.nbytes)])

    def _encode(self, steps: Sequence[Any], stamps: Any = None) -> Any:
        """An encoder, whose commands WebGPU lets run only once. Two `stamps` get the times of their start and end."""
        encoder = self._device.create_command_encoder()
        runs = [(kind, list(run)) for kind, run in itertools.groupby(steps, type)]
        if stamps:  # Only passes write timestamps, so copies at either end need an empty one beside them.
            runs = [(_Bound, [])] * (not runs or runs[0][0] is Copy) + runs
            runs += [(_Bound, [])] * (runs[-1][0] is Copy)
        for number, (kind, run) in enumerate(runs):
            if kind is Copy:
                for source, target in ((copy.source, copy.target) for copy in run):
                    nbytes = whole_words(source.nbytes)
                    encoder.copy_buffer_to_buffer(source.buffer, source.offset, target.buffer, target.offset, nbytes)
                continue
            writes = {"beginning_of_pass_write_index": 0} if number == 0 else {}
            writes |= {"end_of_pass_write_index": 1} if number == len(runs) - 1 else {}
            compute = encoder.begin_compute_pass(
                timestamp_writes={"query_set": stamps, **writes} if stamps and writes else None
            )
            for bound in run:  # Each dispatch sees what those before it wrote.
                compute.set_pipeline(bound.pipeline)
                for index, group in enumerate(bound.groups):
                    compute.set_bind_group(index, group)
                compute.dispatch_workgroups(*bound.grid)
            compute.end()
        return encoder

    def _new_module(self, source: str) -> Any:
        if "fn probe(" not in source:  # A probe brings its own prelude.
            source = wgsl_prelude("f16(" in source and self._converts_halves, self._shuffle_bits) + source
        return self._device.create_shader_module(code=source)

    @functools.cached_property
    def _shuffle_bits(self) -> int:
        with contextlib.suppress(DeviceError):  # The adapter lacks the feature, or this release of wgpu does.
            return features.shuffle_bits(self._probe, self._info["vendor"])
        return 0

    @functools.cached_property
    def _converts_halves(self) -> bool:
        with contextlib.suppress(DeviceError):
            return features.converts_halves(self._probe)
        return False

    def _probe(self, module: str, words: features.Words, threads: int) -> features.Words:
        memory, found = new_range(self, words.nbytes), np.empty_like(words)
        self.upload(memory, words.view(np.uint8))
        self.record([Dispatch(Library(module, b""), "probe", (memory,), len(words) // threads, threads, 0)])()
        self.download(memory, found.view(np.uint8))
        return found

    def _new_pipeline(self, source: str, name: str, count: int) -> Any:
        layouts = [self._storage_layout(count), self._uniform_layout]
        return self._device.create_compute_pipeline(
            layout=self._device.create_pipeline_layout(bind_group_layouts=layouts),
            compute={"module": self._module(source), "entry_point": name},
        )

    def _layout(self, count: int, kind: str) -> Any:
        entry = {"visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
        return self._device.create_bind_group_layout(entries=[{"binding": n, **entry} for n in range(count)])

    def _group(self, layout: Any, ranges: Sequence[Range]) -> Any:
        # A binding cannot be empty, so that of an empty tensor takes the rest of its buffer.
        resources = [
            {"buffer": buffer, "offset": offset, "size": whole_words(nbytes) or buffer.size - offset}
            for buffer, offset, nbytes in ranges
        ]
        entries = [{"binding": number, "resource": resource} for number, resource in enumerate(resources)]
        return self._device.create_bind_group(layout=layout, entries=entries)
