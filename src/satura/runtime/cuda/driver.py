"""The CUDA queue: it takes commands and launches them through the driver API. `gpu.devices` opens it.
It uses the device's primary context, as PyTorch and JAX do."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from cuda import bindings
from cuda.bindings import driver

from satura.errors import DeviceError
from satura.options import DESCRIBED
from satura.runtime.cuda import nvrtc
from satura.runtime.gpu.queue import Bytes, Command, Copy, Dispatch, Range, whole_words
from satura.targets.device import Device, described

_DEFAULT_SHARED = 48 << 10  # A kernel that needs more shared memory has to opt in.
_GRAPH_KERNELS = 3  # With fewer kernels than this, separate launches are faster than a graph.
_BUS_EFFICIENCY = 0.9  # the share of the memory bus's peak rate that kernels achieve
_MOST_LEAD = 64  # how often a timer may repeat its `before` commands, to keep the device busy
_ADVICE = "It takes an NVIDIA GPU: install its driver, release 525 or later for CUDA 12, and 580 or later for CUDA 13."


def checked(answer: tuple[Any, ...]) -> Any:
    """Raise if a call to the driver failed, and otherwise give its last result."""
    if answer[0]:
        raise DeviceError(f"CUDA failed with {answer[0].name}")
    return answer[-1]


def _count() -> int:
    try:
        checked(driver.cuInit(0))
        return int(checked(driver.cuDeviceGetCount()))
    except RuntimeError as error:  # The bindings load the driver at their first call.
        raise DeviceError(f"there is no CUDA device ({str(error).splitlines()[0]}). {_ADVICE}") from error


def _driver_release() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    major, rest = divmod(int(checked(driver.cuDriverGetVersion())), 1000)
    return major, rest // 10


def _check_releases() -> None:
    """A driver serves its own major release of CUDA, whatever the minor one, and all that are older."""
    major, minor = _driver_release()
    installed = {"cuda-bindings": bindings.__version__}
    with contextlib.suppress(DeviceError):  # A saved plan runs without NVRTC.
        installed["NVRTC"] = nvrtc.version()
    if newer := [f"{name} {release}" for name, release in installed.items() if int(release.split(".")[0]) > major]:
        older = (
            ", or use CUDA 12: `pip uninstall nvidia-cuda-nvrtc`, "
            "and then `pip install 'cuda-bindings<13' 'cuda-toolkit[nvrtc]<13'`"
        )
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {major}.{minor}, which is too old for {' and '.join(newer)}. "
            f"Update the driver{older if major == 12 else ''}"
        )


def _load(cubin: bytes) -> Any:
    status, module = driver.cuModuleLoadData(cubin)
    if status in (driver.CUresult.CUDA_ERROR_INVALID_IMAGE, driver.CUresult.CUDA_ERROR_NO_BINARY_FOR_GPU):
        major, minor = _driver_release()
        raise DeviceError(
            f"the NVIDIA driver, which supports CUDA {major}.{minor}, refused a cubin with {status.name}. "
            "If the plan was saved with a later CUDA, compile it again here or update the driver"
        )
    return checked((status, module))


def _attribute(number: int, name: str) -> int:
    key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(driver.cuDeviceGetAttribute(key, checked(driver.cuDeviceGet(number)))))


def _capability(number: int) -> int:
    return 10 * _attribute(number, "COMPUTE_CAPABILITY_MAJOR") + _attribute(number, "COMPUTE_CAPABILITY_MINOR")


def find(target: str) -> int:
    """The number of a target's device. For a described target, it is the first that has the same architecture."""
    if target not in DESCRIBED:
        return int(target.partition(":")[2] or 0)
    model = described(DESCRIBED[target])
    assert model.gpu
    found = [f"sm_{_capability(number)}" for number in range(_count())]
    if model.gpu.architecture not in found:
        raise DeviceError(
            f"a plan for {model.target} runs on {model.gpu.architecture}, and this machine has "
            f"{', '.join(found) or 'no CUDA device'}; compile it for the device 'cuda'"
        )
    return found.index(model.gpu.architecture)


@functools.cache
def open_queue(number: int) -> "CudaQueue":
    if number >= (count := _count()):
        raise DeviceError(f"there is no CUDA device {number}, since this machine has {count}. {_ADVICE}")
    _check_releases()
    return CudaQueue(number)


@dataclass(eq=False)
class Buffer:
    address: int


class CudaQueue:
    """A stream of its own on one device. A buffer is anything with an `address`."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(number))))
        self._module = functools.cache(_load)
        self.describe = functools.cache(self._describe)
        with self.current():
            self.stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this thread use the context, and let it allocate and wait even while some stream is being captured."""
        checked(driver.cuCtxPushCurrent(self._context))
        _, mode = driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            yield
        finally:
            if mode is not None:
                driver.cuThreadExchangeStreamCaptureMode(mode)
            driver.cuCtxPopCurrent()

    def release_with(self, owner: object, release: Callable[[Any], object], handle: Any) -> None:
        """Release a handle of the driver's when `owner` is collected."""

        def finish() -> None:
            with contextlib.suppress(DeviceError), self.current():  # The context may have failed since.
                release(handle)

        weakref.finalize(owner, finish).atexit = False

    def _describe(self) -> Device:
        ask, capability = functools.partial(_attribute, self.number), _capability(self.number)
        model = described("a100" if capability == 80 else "h100" if 90 <= capability < 120 else "rtx4090")
        assert model.gpu
        bus = 2 * 1e3 * ask("MEMORY_CLOCK_RATE") * ask("GLOBAL_MEMORY_BUS_WIDTH") / 8  # at double data rate
        gpu = replace(
            model.gpu,
            architecture=f"sm_{capability}",
            matrix=model.gpu.matrix if capability >= 80 else (),
            copies_async=capability >= 80,
            group_threads=ask("MAX_THREADS_PER_BLOCK"),
            group_shared=ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            core_threads=ask("MAX_THREADS_PER_MULTIPROCESSOR"),
            core_groups=ask("MAX_BLOCKS_PER_MULTIPROCESSOR"),
            core_registers=ask("MAX_REGISTERS_PER_MULTIPROCESSOR"),
            core_shared=ask("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            shared_reserve=ask("RESERVED_SHARED_MEMORY_PER_BLOCK"),
            bandwidth=_BUS_EFFICIENCY * bus or model.gpu.bandwidth,
        )
        name = checked(driver.cuDeviceGetName(256, checked(driver.cuDeviceGet(self.number))))
        return replace(
            model,
            name=name.partition(b"\0")[0].decode(errors="replace"),
            cores=ask("MULTIPROCESSOR_COUNT"),
            caches=(model.caches[0], ask("L2_CACHE_SIZE"), ask("L2_CACHE_SIZE")),
            gigahertz=ask("CLOCK_RATE") / 1e6 or model.gigahertz,
            gpu=gpu,
        )

    def allocate(self, nbytes: int) -> Buffer:
        with self.current():
            buffer = Buffer(int(checked(driver.cuMemAlloc(whole_words(max(nbytes, 1))))))
        self.release_with(buffer, driver.cuMemFree, buffer.address)  # That waits for the work that is in flight.
        return buffer

    def upload(self, target: Range, data: Bytes) -> None:
        with self.current():
            checked(driver.cuMemcpyHtoDAsync(_address(target), data.ctypes.data, data.size, self.stream))
            checked(driver.cuStreamSynchronize(self.stream))

    def download(self, source: Range, data: Bytes) -> None:
        with self.current():
            checked(driver.cuMemcpyDtoHAsync(data.ctypes.data, _address(source), data.size, self.stream))
            checked(driver.cuStreamSynchronize(self.stream))

    def record(self, commands: Sequence[Command]) -> Callable[[], None]:
        recording = Recording(self, commands)

        def submit() -> None:
            with self.current():
                recording.launch(self.stream)

        return submit

    def timer(self, commands: Sequence[Command], before: Sequence[Command]) -> Callable[[], float]:
        """The device must still be busy with `before` when the host has queued the rest.

        Otherwise the time includes the host's, which differs between a graph, a cooperative launch and plain ones.
        """
        recording, preparation, lead = Recording(self, commands), Recording(self, before), 1
        start, end = (self.event(recording, driver.CUevent_flags.CU_EVENT_DEFAULT) for _ in range(2))

        def timer() -> float:
            nonlocal lead
            with self.current():
                while True:
                    for _ in range(lead):
                        preparation.launch(self.stream)
                    checked(driver.cuEventRecord(start, self.stream))
                    recording.launch(self.stream)
                    checked(driver.cuEventRecord(end, self.stream))
                    was_ahead = driver.cuEventQuery(start)[0] == driver.CUresult.CUDA_ERROR_NOT_READY
                    checked(driver.cuEventSynchronize(end))
                    if was_ahead or lead >= _MOST_LEAD:
                        return float(checked(driver.cuEventElapsedTime(start, end))) / 1e3
                    lead *= 2

        return timer

    def event(self, owner: object, flags: int) -> Any:
        with self.current():
            event = checked(driver.cuEventCreate(flags))
        self.release_with(owner, driver.cuEventDestroy, event)
        return event

    def wait_for(self, stream: int) -> None:
        """Wait for the work on a caller's stream, unless that stream is being captured."""
        with self.current():
            if not checked(driver.cuStreamIsCapturing(stream)):
                checked(driver.cuStreamSynchronize(stream))

    def function(self, dispatch: Dispatch) -> Any:
        """The driver's handle of a kernel, whose library is loaded if need be. The context must be current."""
        function = checked(driver.cuModuleGetFunction(self._module(dispatch.library.code), dispatch.name.encode()))
        if dispatch.shared > _DEFAULT_SHARED:
            most = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, most, dispatch.shared))
        return function


def _address(span: Range) -> int:
    return int(span.buffer.address + span.offset)


class _Kernel:
    """A dispatch as the driver takes it: an array of pointers, one to the value of each parameter."""

    def __init__(self, function: Any, dispatch: Dispatch) -> None:
        self.values = np.array([_address(span) for span in dispatch.bindings], np.uint64)
        self._pointers = self.values.ctypes.data + 8 * np.arange(len(self.values), dtype=np.uint64)
        self._launch = function, dispatch.groups, 1, 1, dispatch.threads, 1, 1, dispatch.shared
        self._parameters, self.cooperative = self._pointers.ctypes.data, dispatch.cooperative
        self.node = driver.CUDA_KERNEL_NODE_PARAMS()
        fields = "func gridDimX gridDimY gridDimZ blockDimX blockDimY blockDimZ sharedMemBytes kernelParams"
        for field, value in zip(fields.split(), (*self._launch, self._parameters), strict=True):
            setattr(self.node, field, value)

    def launch(self, stream: Any) -> None:
        if self.cooperative:  # Its one parameter is all of the values, which start where the first pointer points.
            checked(driver.cuLaunchCooperativeKernel(*self._launch, stream, self._parameters))
        else:
            checked(driver.cuLaunchKernel(*self._launch, stream, self._parameters, 0))


class Recording:
    """Commands that can be launched again and again, as one graph where that pays. The context must be current.

    The driver copies a kernel's parameters at each launch, so a buffer may move while earlier launches are in flight.
    """

    def __init__(self, queue: CudaQueue, commands: Sequence[Command]) -> None:
        self._queue, self._commands = queue, commands  # The commands keep their buffers allocated.
        with queue.current():
            self._steps = [x if isinstance(x, Copy) else _Kernel(queue.function(x), x) for x in commands]
        self._uses: dict[object, list[tuple[_Kernel, int, int]]] = {}
        for step, command in zip(self._steps, commands, strict=True):
            if isinstance(step, _Kernel) and isinstance(command, Dispatch):
                for number, span in enumerate(command.bindings):
                    self._uses.setdefault(span.buffer, []).append((step, number, span.offset))
        # Copies come only with kernels of hundreds of parameters, which are too rare to need a graph.
        self._wants_graph = len(commands) >= _GRAPH_KERNELS and not any(
            isinstance(x, Copy) or x.cooperative for x in commands
        )
        self._graph: Any = None
        self._nodes: dict[_Kernel, Any] = {}
        self._stale: set[_Kernel] = set()

    def move(self, buffer: Buffer, address: int) -> None:
        """Make later launches use another address for a buffer."""
        buffer.address = address
        for kernel, number, offset in self._uses.get(buffer, ()):
            kernel.values[number] = address + offset
            self._stale.add(kernel)

    def launch(self, stream: Any) -> None:
        if not self._wants_graph:
            self.launch_singly(stream)
            return
        if self._graph is None:
            self._graph = self._instantiate()
        else:
            for kernel in self._stale:
                checked(driver.cuGraphExecKernelNodeSetParams(self._graph, self._nodes[kernel], kernel.node))
        self._stale.clear()
        checked(driver.cuGraphLaunch(self._graph, stream))

    def launch_singly(self, stream: Any) -> None:
        for step in self._steps:
            if isinstance(step, Copy):
                target, source = _address(step.target), _address(step.source)
                checked(driver.cuMemcpyDtoDAsync(target, source, step.source.nbytes, stream))
            else:
                step.launch(stream)

    def _instantiate(self) -> Any:
        graph = checked(driver.cuGraphCreate(0))
        self._queue.release_with(self, driver.cuGraphDestroy, graph)  # Updates name its nodes, so it has to stay.
        before: list[Any] = []
        for kernel in self._steps:
            assert isinstance(kernel, _Kernel)
            self._nodes[kernel] = checked(driver.cuGraphAddKernelNode(graph, before, len(before), kernel.node))
            before = [self._nodes[kernel]]
        executable = checked(driver.cuGraphInstantiate(graph, 0))
        self._queue.release_with(self, driver.cuGraphExecDestroy, executable)
        return executable
