"""Stands in for NVIDIA's driver, libcuda.so.1, beneath the real cuda.bindings, with its documented rules as assertions.

Device memory is host memory, and kernels run on the emulator. Streams put work off until something waits for it, and
then all of them take turns, so that a missing wait gives a wrong answer.
"""

# ruff: noqa: N802, N815 (the names are NVIDIA's)

import ctypes
import functools
import itertools
import re
import threading
import traceback
from collections import Counter, defaultdict, deque
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64
from types import SimpleNamespace

from cuda.bindings import driver

from satura.ir.dtypes import DType
from satura.ir.tiles.gpu.warpgroups import TensorMap
from satura.runtime import emulator, toolchain
from satura.runtime.gpu.queue import Dispatch, Range

OUT_OF_MEMORY, NO_DEVICE, NO_BINARY, NOT_FOUND, NOT_READY, UNKNOWN = 2, 100, 209, 500, 600, 999
CONTEXT, RELAXED = 7, 2
Handle, Out = c_uint64, POINTER(c_uint64)
A10 = {
    "COMPUTE_CAPABILITY_MAJOR": 8,
    "COMPUTE_CAPABILITY_MINOR": 6,
    "MULTIPROCESSOR_COUNT": 72,
    "CLOCK_RATE": 1695000,
    "MEMORY_CLOCK_RATE": 6251000,
    "GLOBAL_MEMORY_BUS_WIDTH": 384,
    "L2_CACHE_SIZE": 6 << 20,
    "MAX_THREADS_PER_BLOCK": 1024,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 101376,
    "MAX_THREADS_PER_MULTIPROCESSOR": 1536,
    "MAX_BLOCKS_PER_MULTIPROCESSOR": 16,
    "MAX_REGISTERS_PER_MULTIPROCESSOR": 65536,
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": 102400,
    "RESERVED_SHARED_MEMORY_PER_BLOCK": 1024,
}
H100 = A10 | {"COMPUTE_CAPABILITY_MAJOR": 9, "COMPUTE_CAPABILITY_MINOR": 0, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 232448}
_SHIM = """
void *(*find)(const char *);
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
    *function = find(name);
    return 0;
}
"""


class NodeParameters(ctypes.Structure):
    _fields_ = (("function", Handle), ("sizes", c_uint * 7), ("parameters", POINTER(Out)), ("extra", Handle))


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("key", c_int), ("padding", c_int), ("value", c_int * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (("sizes", c_uint * 7), ("stream", Handle), ("attributes", POINTER(LaunchAttribute)), ("count", c_uint))


class Driver:
    """Each method named like a function of cuda.h has that function's C types as its annotations."""

    def __init__(self):
        self.present, self.devices = False, [H100, A10]
        self.libraries = {}  # for each cubin, the emulator's build of its source
        self.calls, self.violations = Counter(), []
        self.memory, self.objects, self.freed = {}, {}, []
        self.streams = defaultdict(deque)
        self.captures = {}
        self.clock, self.release = 0.0, 13000
        self.log = []  # what the device has done, in order: "event", a kernel's name, or the bytes of a copy within it
        self.head_start = 0  # the steps that a stream gets through while the host makes a launch
        self.lock = threading.RLock()
        self._thread = threading.local()
        self._handles = itertools.count(100)
        self._emulator = emulator.EmulatedQueue()

    @functools.cache  # noqa: B019 (there is one, for good)
    def entry(self, name):
        if not (method := getattr(self, name.decode(), None)):
            return None

        def guarded(*args):
            with self.lock:
                self.calls[method.__name__] += 1
                try:
                    if not re.match("cu(Init|Driver|Device|Ctx|Thread)", method.__name__):
                        assert self._state().contexts, "no context is current"
                    return method(*args) or 0
                except Exception:
                    self.violations.append(traceback.format_exc())
                    return UNKNOWN

        return ctypes.CFUNCTYPE(c_int, *method.__annotations__.values())(guarded)

    def _state(self):
        return vars(self._thread).setdefault("state", SimpleNamespace(contexts=0, mode=0))

    def _new(self, out, value):
        out[0] = next(self._handles)
        self.objects[out[0]] = value

    def _unsafe(self):
        assert not self.captures or self._state().mode == RELAXED, "this would invalidate a capture"

    def _rest(self, address):
        """The memory from there to the end of its allocation."""
        for start, data in list(self.memory.items()):
            if start <= address < start + data.size:
                return data[address - start :]
        raise AssertionError(f"{address:#x} is not in device memory")

    def _submit(self, stream, step):
        """A step gives False if it cannot run yet."""
        (self.captures[stream].steps if stream in self.captures else self.streams[stream]).append(step)

    def _run_until(self, done):
        while self.freed and not any(self.streams.values()):
            del self.memory[self.freed.pop()]
        while not done():
            ran = [queue for queue in list(self.streams.values()) if queue and queue[0]() is not False]
            assert ran, "the streams wait for each other"
            for queue in ran:
                queue.popleft()

    def _kernel(self, function, sizes, parameters, cooperative=False):
        """A step, with the values that the parameters have now."""
        kernel, (groups, y, z, threads, ty, tz, shared) = self.objects[function], sizes
        assert y == z == ty == tz == 1 <= groups
        assert shared <= kernel.most_shared
        assert not cooperative or groups <= self.devices[0]["MULTIPROCESSOR_COUNT"]
        # A megakernel has one parameter, which holds all addresses.
        addresses = [parameters[0][n] if kernel.is_struct else parameters[n][0] for n in range(kernel.count)]

        maps = [self._map(parameters[n], addresses) for n in range(kernel.count, kernel.count + kernel.maps)]
        symbols = tuple(parameters[kernel.count + kernel.maps][: kernel.symbols]) if kernel.symbols else ()

        def step():
            rests = map(self._rest, addresses)
            bindings = tuple(Range(SimpleNamespace(data=rest), 0, rest.size) for rest in rests)
            dispatch = Dispatch(
                kernel.library, kernel.name, bindings, groups, threads, shared, cooperative, tuple(maps), sizes=symbols
            )
            self._emulator.record([dispatch])()
            self.clock += 0.01  # milliseconds
            self.log.append(kernel.name)

        return step

    def _map(self, words, addresses):
        """The mock's tensor map holds an address and a handle. The emulator wants the binding at that address."""
        return addresses.index(words[0]), self.objects[words[1]]

    def _node(self, node):
        assert not node.extra
        return self._kernel(node.function, node.sizes, node.parameters)

    def _copy(self, stream, target, source, nbytes, *on_device):
        def step():
            assert all(self._rest(address).size >= nbytes for address in on_device)
            ctypes.memmove(target, source, nbytes)
            if len(on_device) == 2:
                self.clock += 1
                self.log.append(nbytes)

        self._submit(stream, step)

    # What a test does in the caller's place.

    def tensor(self, array):
        """The device address of a copy, and the copy."""
        data = self._emulator.allocate(array.nbytes).data
        self.memory[data.ctypes.data] = data
        data.view(array.dtype)[:] = array
        return data.ctypes.data, data.view(array.dtype)

    def begin_capture(self, stream):
        self.captures[stream] = SimpleNamespace(number=next(self._handles), steps=[])

    def end_capture(self, stream):
        return self.captures.pop(stream).steps

    def finish(self):
        with self.lock:
            self._run_until(lambda: not any(self.streams.values()))

    # The driver API.

    def cuGetProcAddress(self, name: c_char_p, function: Out, release: c_int, flags: c_uint64, status: POINTER(c_int)):
        function[0], status[0] = ctypes.cast(self.entry(name), ctypes.c_void_p).value, 0

    def cuInit(self, flags: c_uint):
        return 0 if self.present else NO_DEVICE

    def cuDriverGetVersion(self, release: POINTER(c_int)):
        release[0] = self.release

    def cuDeviceGetCount(self, count: POINTER(c_int)):
        count[0] = len(self.devices)

    def cuDeviceGet(self, device: POINTER(c_int), number: c_int):
        assert 0 <= number < len(self.devices)
        device[0] = number

    def cuDeviceGetName(self, name: Handle, length: c_int, device: c_int):
        ctypes.memmove(name, b"Mock GPU\0junk", 13)

    def cuDeviceGetAttribute(self, value: POINTER(c_int), key: c_int, device: c_int):
        value[0] = self.devices[device][driver.CUdevice_attribute(key).name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, context: Out, device: c_int):
        context[0] = CONTEXT

    def cuCtxGetCurrent(self, context: Out):
        context[0] = CONTEXT if self._state().contexts else 0

    def cuCtxPushCurrent(self, context: Handle):
        assert context == CONTEXT
        self._state().contexts += 1

    def cuCtxPopCurrent(self, context: Out):
        assert self._state().contexts
        self._state().contexts -= 1
        assert self._state().contexts or self._state().mode == 0, "the thread's capture mode was not put back"

    def cuThreadExchangeStreamCaptureMode(self, mode: POINTER(c_int)):
        mode[0], self._state().mode = self._state().mode, mode[0]

    def cuMemAlloc(self, address: Out, nbytes: c_size_t):
        self._unsafe()
        assert nbytes
        if nbytes > 1 << 28:
            return OUT_OF_MEMORY
        data = self._emulator.allocate(nbytes).data
        address[0], self.memory[data.ctypes.data] = data.ctypes.data, data
        return 0

    def cuMemFree(self, address: Handle):
        self._unsafe()
        # The driver would wait for the streams. This may be a finalizer in the middle of a step, so it cannot.
        self.freed.append(address)

    def cuMemcpyHtoDAsync(self, target: Handle, source: Handle, nbytes: c_size_t, stream: Handle):
        self._copy(stream, target, source, nbytes, target)

    def cuMemcpyDtoHAsync(self, target: Handle, source: Handle, nbytes: c_size_t, stream: Handle):
        self._copy(stream, target, source, nbytes, source)

    def cuMemcpyDtoDAsync(self, target: Handle, source: Handle, nbytes: c_size_t, stream: Handle):
        self._copy(stream, target, source, nbytes, source, target)

    def cuModuleLoadData(self, module: Out, image: Handle):
        self._unsafe()
        for cubin, library in self.libraries.items():
            if all(ctypes.string_at(image, n) == cubin[:n] for n in (8, 64, len(cubin))):
                return self._new(module, library)
        return NO_BINARY

    def cuModuleGetFunction(self, function: Out, module: Handle, name: c_char_p):
        library, name = self.objects[module], name.decode()
        if not (found := re.search(rf"\b{name}\(([^)]*)\)", library.source)):
            return NOT_FOUND
        places = re.search(r"Places<(\d+), (\d+)>", found[1])
        count = sum(map(int, places.groups())) if places else found[1].count("*")
        kernel = SimpleNamespace(library=library, name=name, count=count, is_struct=places, most_shared=48 << 10)
        kernel.symbols = sum(map(int, re.findall(r"Sizes<(\d+)>", found[1])))
        kernel.maps = found[1].count("TensorMap")
        kernel.waits = "await_earlier_kernel" in library.source[found.end() :].partition("__global__")[0]
        return self._new(function, kernel)

    def cuFuncSetAttribute(self, function: Handle, key: c_int, value: c_int):
        assert key == driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.objects[function].most_shared = value

    def cuLaunchKernel(
        self,
        function: Handle,
        groups: c_uint,
        y: c_uint,
        z: c_uint,
        threads: c_uint,
        ty: c_uint,
        tz: c_uint,
        shared: c_uint,
        stream: Handle,
        parameters: POINTER(Out),
        extra: Handle,
    ):
        assert not extra
        self._submit(stream, self._kernel(function, (groups, y, z, threads, ty, tz, shared), parameters))

    def cuLaunchKernelEx(
        self, config: POINTER(LaunchConfig), function: Handle, parameters: POINTER(Out), extra: Handle
    ):
        [attribute] = config[0].attributes[: config[0].count]
        assert attribute.key == driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        assert attribute.value[0] == 1
        assert self.objects[function].waits, "it would run beside the kernel before it"
        self._submit(config[0].stream, self._kernel(function, config[0].sizes, parameters))

    def cuTensorMapEncodeTiled(
        self,
        words: Out,
        kind: c_int,
        dims: c_uint,
        address: Handle,
        sizes: Out,
        strides: Out,
        box: POINTER(c_uint),
        steps: POINTER(c_uint),
        interleave: c_int,
        swizzle: c_int,
        promotion: c_int,
        fill: c_int,
    ):
        name = driver.CUtensorMapDataType(kind).name.rpartition("_")[2]
        stored = DType.float16 if name == "UINT16" else DType.float32
        assert ctypes.addressof(words.contents) % 64 == 0
        assert (interleave, fill, steps[:dims]) == (0, 0, [1] * dims)
        assert all(x % 16 == 0 for x in (address, *strides[: dims - 1]))
        assert dims <= 5 and all(0 < x <= 256 for x in box[:dims])  # noqa: PT018
        assert box[0] * stored.itemsize == 16 << swizzle
        shape = (tuple(x[:n]) for x, n in ((sizes, dims), (strides, dims - 1), (box, dims)))
        words[0], words[1] = address, next(self._handles)
        self.objects[words[1]] = TensorMap(stored, 0, *shape)

    def cuTensorMapReplaceAddress(self, words: Out, address: Handle):
        words[0] = address

    def cuLaunchCooperativeKernel(
        self,
        function: Handle,
        groups: c_uint,
        y: c_uint,
        z: c_uint,
        threads: c_uint,
        ty: c_uint,
        tz: c_uint,
        shared: c_uint,
        stream: Handle,
        parameters: POINTER(Out),
    ):
        self._submit(stream, self._kernel(function, (groups, y, z, threads, ty, tz, shared), parameters, True))

    def cuStreamCreate(self, stream: Out, flags: c_uint):
        assert flags == 1, "a blocking stream would wait for the default one, which breaks a capture"
        self._new(stream, None)

    def cuStreamSynchronize(self, stream: Handle):
        self._unsafe()
        assert stream not in self.captures
        self._run_until(lambda: not self.streams[stream])

    def cuStreamIsCapturing(self, stream: Handle, status: POINTER(c_int)):
        status[0] = stream in self.captures

    def cuStreamGetCaptureInfo(self, stream: Handle, status: POINTER(c_int), number: Out):
        status[0], number[0] = 1, self.captures[stream].number

    def cuStreamWaitEvent(self, stream: Handle, event: Handle, flags: c_uint):
        assert stream not in self.captures, "a capture cannot wait for work outside it"
        record = self.objects[event].record
        self._submit(stream, lambda: not record or record.time is not None)

    def cuEventCreate(self, event: Out, flags: c_uint):
        self._new(event, SimpleNamespace(timed=not flags & 2, record=None))

    def cuEventRecord(self, event: Handle, stream: Handle):
        assert stream not in self.captures
        record = self.objects[event].record = SimpleNamespace(time=None)

        def step():
            record.time = self.clock
            self.log.append("event")

        self._submit(stream, step)

    def cuEventQuery(self, event: Handle):
        return NOT_READY if self.objects[event].record.time is None else 0

    def cuEventSynchronize(self, event: Handle):
        self._run_until(lambda: self.objects[event].record.time is not None)

    def cuEventElapsedTime(self, milliseconds: POINTER(c_float), start: Handle, end: Handle):
        assert self.objects[start].timed
        milliseconds[0] = self.objects[end].record.time - self.objects[start].record.time

    def cuGraphCreate(self, graph: Out, flags: c_uint):
        self._new(graph, {})

    def cuGraphAddKernelNode(self, node: Out, graph: Handle, before: Out, count: c_size_t, p: POINTER(NodeParameters)):
        self._new(node, SimpleNamespace(before=before[:count], waits=self.objects[p[0].function].waits))
        self.objects[graph][node[0]] = self._node(p[0])

    def cuGraphAddDependencies(self, graph: Handle, earlier: Out, later: Out, edge: POINTER(c_ubyte), count: c_size_t):
        assert (count, edge[:3]) == (1, [1, 0, 1]), "this is no programmatic edge"
        assert self.objects[later[0]].waits, "it would run beside the kernel before it"
        self.objects[later[0]].before.append(earlier[0])

    def cuGraphInstantiateWithFlags(self, executable: Out, graph: Handle, flags: c_uint64):
        for earlier, later in itertools.pairwise(self.objects[graph]):
            assert self.objects[later].before == [earlier], "it would not wait for the kernel before it"
        self._new(executable, SimpleNamespace(graph=graph, steps=dict(self.objects[graph])))

    def cuGraphExecKernelNodeSetParams(self, executable: Handle, node: Handle, p: POINTER(NodeParameters)):
        assert node in self.objects[self.objects[executable].graph]
        self.objects[executable].steps[node] = self._node(p[0])

    def cuGraphLaunch(self, executable: Handle, stream: Handle):
        assert stream not in self.captures
        if self.head_start:
            left = max(0, len(self.streams[stream]) - self.head_start)
            self._run_until(lambda: len(self.streams[stream]) <= left)
            self.clock += 0 if left else 5  # The device idles until the launch arrives.
        self.streams[stream] += self.objects[executable].steps.values()

    def cuGraphDestroy(self, handle: Handle):
        del self.objects[handle]

    cuGraphExecDestroy = cuEventDestroy = cuGraphDestroy


@functools.cache
def install():
    """From now on, this process finds the mock when it asks for libcuda.so.1."""
    mock = Driver()
    shim = ctypes.CDLL(str(toolchain.build(_SHIM, flags=["-Wl,-soname,libcuda.so.1"])))
    address = lambda name: ctypes.cast(mock.entry(name), ctypes.c_void_p).value  # noqa: E731
    mock.find = ctypes.CFUNCTYPE(ctypes.c_void_p, c_char_p)(address)
    ctypes.c_void_p.in_dll(shim, "find").value = ctypes.cast(mock.find, ctypes.c_void_p).value
    return mock
