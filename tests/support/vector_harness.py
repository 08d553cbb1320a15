"""A program that exposes every function of vector.h over a pipe, so that any compiler and an emulator can run it."""

import struct
import subprocess

import numpy as np

from satura.ir.dtypes import DType
from satura.ir.functions import BINARY, COMPARISONS, DOTS, FOLDS, UNARY
from satura.runtime.toolchain import FLAGS, INCLUDE

REGISTER_TYPES = [dtype for dtype in DType if dtype.widened is dtype]
STRIDES = (3, -2)
GATHERED = (DType.float32, DType.int8, DType.float16, DType.int64)  # one of each size

MAIN = """
static char *before_guard_page(int64_t slot, int64_t bytes) {
    enum { SLOT = 1 << 24, GUARD = 1 << 16 };
    static char *slots[4];
    if (!slots[slot]) {
        slots[slot] = mmap(0, SLOT + GUARD, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
        mprotect(slots[slot] + SLOT, GUARD, PROT_NONE);
    }
    return slots[slot] + SLOT - bytes;
}

int main(void) {
    int64_t head[6];  // The function, the count, and the bytes of the output and of three inputs.
    while (fread(head, sizeof head, 1, stdin)) {
        char *data[4];
        for (int i = 0; i < 4; i++) {
            data[i] = before_guard_page(i, head[2 + i]);
            if (fread(data[i], 1, head[2 + i], stdin) != (size_t)head[2 + i]) return 1;
        }
        for (int64_t i = 0; i < head[1]; i += LANES) functions[head[0]](data[0], data[1], data[2], data[3], i);
        fwrite(data[0], 1, head[2], stdout);
        fflush(stdout);
    }
}
"""


def part_sizes(dtype, lanes):
    """float32 has a path for each size; the other types share one."""
    return range(1, lanes) if dtype is DType.float32 else (1, lanes - 1)


def _mapped(result, expression, *operands):
    loads = [f"load_{dtype.value}(({dtype.value}_t *){name} + i)" for dtype, name in zip(operands, "abc", strict=False)]
    return f"store_{result.value}(({result.value}_t *)out + i, {expression.format(*loads)});"


def _register_functions(dtype):
    t = dtype.value
    calls = {f"{fn}_{t}": (dtype, dtype) for fn, types in UNARY.items() if dtype in types}
    calls |= {f"fold_{fn}_{t}": (dtype, dtype) for fn, types in FOLDS.items() if dtype in types}
    for fn, types in BINARY.items():
        if dtype in types:
            calls[f"{fn}_{t}"] = (DType.bool if fn in COMPARISONS else dtype, dtype, dtype)
    # Widened, so that the store cannot do the rounding for the cast.
    calls |= {f"cast_{t}_{target.value}": (target.widened, dtype) for target in DType}
    calls[f"select_{t}"] = (dtype, DType.bool, dtype, dtype)
    if dtype.is_float:
        calls[f"fma_{t}"] = calls[f"fma_in_place_{t}"] = (dtype,) * 4
    if dtype is DType.float32:
        calls["exp_nonpositive_f32"] = calls["exp_weight_f32"] = calls["exp_beside_one_f32"] = (dtype, dtype)
    if dtype is DType.int32:
        calls |= {f"add_{name}_i32": (dtype,) * 4 for name, (member, _) in DOTS.items() if member.is_integer}
    for name, (result, *operands) in calls.items():
        call = f"{name}({', '.join(['{}'] * len(operands))})"
        if result.is_integer and result.itemsize < 4:  # Widened, so that the store cannot wrap it.
            yield name, _mapped(DType.int32, f"cast_{result.value}_i32({call})", *operands)
        else:
            yield name, _mapped(result, call, *operands)
    yield f"splat_{t}", _mapped(dtype, f"splat_{t}((({t}_t *)a)[i])")


def _memory_functions(dtype, lanes):
    t = dtype.value
    yield f"load_{t}", _mapped(dtype.widened, "{}", dtype)
    yield f"store_{t}", _mapped(dtype, "{}", dtype.widened)
    yield f"unaligned_{t}", f"store_{t}(({t}_t *)out + 1, load_{t}(({t}_t *)a + 1));"
    yield f"load_splat_{t}", _mapped(dtype, f"load_splat_{t}(({t}_t *)a + i)")
    for n in part_sizes(dtype, lanes):
        yield f"load_part_{t}_{n}", f"store_{t}(out, load_part_{t}(a, {n}));"
        yield f"store_part_{t}_{n}", f"store_part_{t}(({t}_t *)out + 1, load_{t}(a), {n});"
    for n in (1, lanes - 1, lanes):
        first, stride = "((int64_t *)b)[0]", "((int64_t *)b)[1]"
        yield f"load_strided_{t}_{n}", f"store_{t}(out, load_strided_{t}(({t}_t *)a + {first}, {stride}, {n}));"
        yield f"store_strided_{t}_{n}", f"store_strided_{t}(({t}_t *)out + {first}, {stride}, load_{t}(a), {n});"


def _gathers(dtype, lanes):
    """The positions are in b, and the number of elements of a is in c."""
    t = dtype.value
    for n in (lanes - 1, lanes):
        yield f"load_gathered_{t}_{n}", f"store_{t}(out, load_gathered_{t}(a, 1, load_i32(b), {n}));"
        if dtype.itemsize <= 4:
            yield f"load_nearby_{t}_{n}", f"store_{t}(out, load_nearby_{t}(a, *(int *)c, 1, load_i32(b), {n}));"
    yield f"load_alternate_{t}", f"store_{t}(out, load_strided_{t}(a, 2, LANES));"
    yield f"load_reversed_{t}", f"store_{t}(out, load_strided_{t}(({t}_t *)a + LANES - 1, -1, LANES));"


def _functions(lanes):
    for dtype in REGISTER_TYPES:
        yield from _register_functions(dtype)
    for dtype in DType:
        yield from _memory_functions(dtype, lanes)
    for dtype in GATHERED:
        yield from _gathers(dtype, lanes)
    for fn in ("max", "min"):
        for name, constant in (("zero", "0"), ("nan", '__builtin_nanf("")')):
            yield f"{fn}_{name}_first", _mapped(DType.float32, f"{fn}_f32(splat_f32({constant}), {{}})", DType.float32)
            yield f"{fn}_{name}_second", _mapped(DType.float32, f"{fn}_f32({{}}, splat_f32({constant}))", DType.float32)
    for dtype in (DType.int32, DType.int64):
        yield f"mod_by_7_{dtype.value}", _mapped(dtype, f"mod_{dtype.value}({{}}, splat_{dtype.value}(-7))", dtype)
    yield "lane_i32", _mapped(DType.int32, "lane_i32()")
    yield "lane_i64", _mapped(DType.int64, "lane_i64()")
    yield "any_bool", _mapped(DType.bool, "splat_bool(any_bool({}))", DType.bool)
    yield "transpose", "vf32 r[LANES]; memcpy(r, a, sizeof r); transpose_f32(r); memcpy(out, r, sizeof r);"


def source(lanes):
    bodies = dict(_functions(lanes))
    parameters = "void *out, void *a, void *b, void *c, int64_t i"
    return "\n".join(
        [
            # Both forms of the vectors of 64-bit lanes are tested, each at some width.
            f'#define LANES {lanes}\n{"#define PAIRED" * (lanes != 4)}\n#include "vector.h"',
            "#include <stdio.h>\n#include <string.h>\n#include <sys/mman.h>",
            *(f"static void run_{name}({parameters}) {{ {body} }}" for name, body in bodies.items()),
            f"static void (*functions[])({parameters}) = {{{', '.join(f'run_{name}' for name in bodies)}}};",
            MAIN,
        ]
    )


def compile_harness(compiler, lanes, output):
    command = [*compiler, *FLAGS, "-Wall", "-Werror", "-Wno-psabi", f"-I{INCLUDE}", "-xc", "-", "-o", output]
    libraries = [] if "-c" in compiler else ["-lm"]
    return subprocess.run([*command, *libraries], input=source(lanes), capture_output=True, text=True, check=False)


class Harness:
    def __init__(self, process, lanes):
        self.lanes = lanes
        self._process = process
        self._numbers = {name: number for number, (name, _) in enumerate(_functions(lanes))}

    def call(self, name, out, *inputs, count=1):
        """What the function leaves in a copy of `out`. Each array ends where an unreadable page begins."""
        data = [array.tobytes() for array in (out, *inputs)] + [b""] * (3 - len(inputs))
        self._process.stdin.write(struct.pack("6q", self._numbers[name], count, *map(len, data)) + b"".join(data))
        self._process.stdin.flush()
        reply = self._process.stdout.read(out.nbytes)
        assert len(reply) == out.nbytes, f"{name} crashed"
        return np.frombuffer(reply, out.dtype).reshape(out.shape)

    def map(self, name, dtype, *inputs):
        """The function of each element."""
        count = len(inputs[0])
        padded = -(-count // self.lanes) * self.lanes
        return self.call(name, np.zeros(padded, dtype), *(np.resize(x, padded) for x in inputs), count=count)[:count]
