"""Small plans with kernels written by hand in each dialect, for testing runtimes apart from the code generator."""

import functools
from dataclasses import dataclass

import numpy as np

from satura.codegen.source import Launch
from satura.ir.dtypes import DType
from satura.plan.plan import Call, Library, Place, Plan
from satura.runtime.gpu.devices import build, describe

THREADS = 32
SIZE = 75  # elements of every tensor: two groups, and a ragged third
BYTES = 4 * SIZE
SPACING = 512  # of tensors in the arena or in a bundle


@dataclass(frozen=True)
class Kernel:
    """Element by element, its last argument becomes an expression of the others, which are a, b, c and d."""

    operands: int
    expression: str
    fault: str = "0"  # the bits to raise
    bundled: int = 0
    shared: int = 0


KERNELS = {
    "add": Kernel(2, "a + b"),
    "triple": Kernel(1, "a * 3"),
    "checked": Kernel(1, "a + 1", fault="-a / 1000"),
    "bundled": Kernel(4, "a + 2 * b + 3 * c + 4 * d", bundled=3),
    "first": Kernel(2, "a"),
    "roomy": Kernel(1, "a * 3", shared=100 << 10),
}


def source(dialect):
    return "".join(_kernel(dialect, name, kernel) for name, kernel in KERNELS.items())


def _kernel(dialect, name, kernel):
    own = kernel.operands + 1 - kernel.bundled
    arrays = [f"{name}{number}" for number in range(own + bool(kernel.bundled))]
    places = [(arrays[min(n, own)], f"i + {max(0, n - own) * SPACING // 4}") for n in range(kernel.operands + 1)]
    *reads, (output, at) = places
    read = {x: place for x, place in zip("abcd", reads, strict=False) if x in kernel.expression}
    if dialect == "wgsl":
        variables = [*(f"{x}: array<i32>" for x in arrays), f"{name}_faults: array<atomic<u32>>"]
        return f"""
            {"".join(f"@group(0) @binding({n}) var<storage, read_write> {x};" for n, x in enumerate(variables))}
            @compute @workgroup_size({THREADS}) fn {name}(@builtin(global_invocation_id) id: vec3<u32>) {{
                let i = i32(id.x);
                if i >= {SIZE} {{ return; }}
                {"".join(f"let {x} = {array}[{index}];" for x, (array, index) in read.items())}
                if {kernel.fault} > 0 {{ atomicOr(&{name}_faults[0], u32({kernel.fault})); }}
                {output}[{at}] = {kernel.expression};
            }}"""
    if dialect == "cuda":
        parameters = "".join(f"i32_t *{x}, " for x in arrays)
        head = f'extern "C" __global__ void {name}({parameters}unsigned *faults) {{\n'
        head += "const int group = blockIdx.x, member = threadIdx.x;"
    else:
        parameters = "".join(f"device i32_t *{x} [[buffer({n})]], " for n, x in enumerate(arrays))
        head = f"""kernel void {name}({parameters}device atomic_uint *faults [[buffer({len(arrays)})]],
            threadgroup char *shared [[threadgroup(0)]], uint group [[threadgroup_position_in_grid]],
            uint member [[thread_position_in_threadgroup]]) {{"""
    return f"""{head}
        const int i = group * {THREADS} + member;
        if (i >= {SIZE}) return;
        {"".join(f"const i32 {x} = load_global({array}, {index});" for x, (array, index) in read.items())}
        if ({kernel.fault} > 0) raise_fault(faults, {kernel.fault});
        store_global({output}, {at}, {kernel.expression});
    }}
    """


@functools.cache
def library(target):
    device = describe(target)
    return Library(source(device.gpu.dialect), build(source(device.gpu.dialect), device))


def place(name):
    """x0 is an input, y0 an output, k0 a constant, and t0 a tensor in the arena."""
    kind = {"x": "input", "y": "output", "k": "constant", "t": "arena"}[name[0]]
    return Place(kind, int(name[1:]) * (SPACING if kind == "arena" else 1))


def call(line, sizes=None):
    """From a line like "add x0 x1 y0", which may start with "once"."""
    name, *args = line.removeprefix("once ").split()
    kernel = KERNELS[name]
    written = (False,) * kernel.operands + (True,)
    bundle = tuple(range(0, kernel.bundled * SPACING, SPACING))
    launch = Launch(THREADS, kernel.shared, sizes or (BYTES,) * len(args), written, kernel.fault != "0", bundle)
    return Call(0, name, tuple(map(place, args)), -(-SIZE // THREADS), line.startswith("once"), launch)


def plan(target, *lines, inputs=(0,)):
    calls = tuple(call(line) if isinstance(line, str) else line for line in lines)
    places = {x for each in calls for x in each.args}
    outputs = tuple(((SIZE,), DType.int32) for x in places if x.kind == "output")
    constants = tuple(BYTES for x in places if x.kind == "constant")
    arena = max((x.at + SPACING for x in places if x.kind == "arena"), default=0)
    return Plan(inputs, outputs, (library(target),), calls, constants, arena, 0, target)


X, W, V = np.random.default_rng(0).integers(0, 100, (3, SIZE), np.int32)
CHAIN = "triple x0 t0", "triple t0 t1", "add t0 t1 t2", "triple t2 y0"  # 36 x


def run(program, *inputs):
    return [output.tolist() for output in program.run([x.ctypes.data for x in inputs])]


def lists(*arrays):
    return [array.tolist() for array in arrays]
