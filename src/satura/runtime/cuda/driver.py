"""The CUDA queue: it takes commands and launches them through the driver API. `gpu.devices` opens it.
It uses the device's primary context, as PyTorch and JAX do."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from cuda import bindings
from cuda.bindings import driver

from satura.errors import DeviceError
from satura.ir.tiles.gpu.instructions import INSTRUCTIONS, WARPGROUP_ARCHITECTURE
from satura.options import DESCRIBED
from satura.runtime.cuda import nvrtc
from satura.runtime.cuda.recording import Buffer, Recording, address_of
from satura.runtime.cuda.status import checked
from satura.runtime.gpu.queue import Bytes, Command, Dispatch, Range, whole_words
from satura.targets.device import Device, described

_DEFAULT_SHARED = 48 << 10  # A kernel that needs more shared memory has to opt in.
_BUS_EFFICIENCY = 0.9  # the share of the memory bus's peak rate that kernels achieve
_MOST_LEAD = 64  # how often a timer may repeat its `before` commands, to keep the device busy
_ADVICE = "It takes an NVIDIA GPU: install its driver, release 525 or later for CUDA 12, and 580 or later for CUDA 13."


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


def _available(rows: Sequence[str], capability: int) -> tuple[str, ...]:
    """Those of the matrix instructions that an architecture has."""
    warpgroups = f"sm_{capability}" == WARPGROUP_ARCHITECTURE
    return tuple(x for x in rows if capability >= 80 and (warpgroups or INSTRUCTIONS[x].operands != "descriptors"))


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


class CudaQueue:
    """A stream of its own on one device. A buffer is anything with an `address`."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(number))))
        self.can_overlap = _capability(number) >= 90 and _driver_release() >= (12, 3)  # kernels, also in a graph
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

    def is_current(self) -> bool:
        return int(driver.cuCtxGetCurrent()[1]) == int(self._context)

    def release_with(self, owner: object, release: Callable[[Any], object], handle: Any) -> None:
        """Release a handle of the driver's when `owner` is collected."""

        def finish() -> None:
            with contextlib.suppress(DeviceError), self.current():  # The context may have failed since.
                release(handle)

        weakref.finalize(owner, finish).atexit = False

    def bus_rate(self) -> float:
        """The most bytes that main memory's bus can move in a second, at double data rate."""
        return (
            2e3 * _attribute(self.number, "MEMORY_CLOCK_RATE") * _attribute(self.number, "GLOBAL_MEMORY_BUS_WIDTH") / 8
        )

    def _describe(self) -> Device:
        ask, capability = functools.partial(_attribute, self.number), _capability(self.number)
        model = described("a100" if capability == 80 else "h100" if 90 <= capability < 120 else "rtx4090")
        assert model.gpu
        gpu = replace(
            model.gpu,
            architecture=f"sm_{capability}",
            matrix=_available(model.gpu.matrix, capability),
            lossy_matrix=_available(model.gpu.lossy_matrix, capability),
            overlaps_launches=capability >= 90,
            copies_async=capability >= 80,
            group_threads=ask("MAX_THREADS_PER_BLOCK"),
            group_shared=ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            core_threads=ask("MAX_THREADS_PER_MULTIPROCESSOR"),
            core_groups=ask("MAX_BLOCKS_PER_MULTIPROCESSOR"),
            core_registers=ask("MAX_REGISTERS_PER_MULTIPROCESSOR"),
            core_shared=ask("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            shared_reserve=ask("RESERVED_SHARED_MEMORY_PER_BLOCK"),
            bandwidth=_BUS_EFFICIENCY * self.bus_rate() or model.gpu.bandwidth,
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
            checked(driver.cuMemcpyHtoDAsync(address_of(target), data.ctypes.data, data.size, self.stream))
            checked(driver.cuStreamSynchronize(self.stream))

    def download(self, source: Range, data: Bytes) -> None:
        with self.current():
            checked(driver.cuMemcpyDtoHAsync(data.ctypes.data, address_of(source), data.size, self.stream))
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
