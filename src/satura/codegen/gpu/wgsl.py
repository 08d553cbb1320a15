"""The dialect of WGSL. wgsl_tensors.py declares each kernel's buffers."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from satura.codegen.gpu.dialect import TRUE, Dialect, LaunchShape, Pointer
from satura.codegen.gpu.wgsl_tensors import Tensors, packed, unpacked
from satura.codegen.writer import c_size
from satura.errors import UnsupportedError
from satura.ir.dtypes import DType
from satura.ir.sizes import at_most

GRID_WIDTH = 65535  # Every adapter takes this many groups along one dimension of a dispatch.
MOST_SYMBOLS = 64  # that the prelude's `symbol_values` holds


class Wgsl(Dialect):
    _kernel = ""  # Variables at the top of a module take its name as a prefix.
    _tensors: Tensors

    def type(self, dtype: DType) -> str:
        return "i64_t" if dtype is DType.int64 else super().type(dtype)

    def declare(self, name: str, dtype: DType | None, expression: str, mutable: bool = False) -> None:
        self.line(f"{'var' if mutable else 'let'} {name}: {self.type(dtype or DType.int32)} = {expression};")

    def array(self, name: str, dtype: DType, length: int) -> None:
        self.line(f"var {name}: array<{self.type(dtype)}, {length}>;")

    def loop(self, counter: str, condition: str) -> AbstractContextManager[None]:
        return self.braces(f"for (var {counter} = 0; {condition}; {counter}++)")

    def load(self, pointer: Pointer, at: str, count: int, ok: str) -> list[str]:
        name, stored = f"{self._kernel}_{pointer.name}", pointer.stored
        places = [f"{at} + {number}" if number else at for number in range(count)]
        if pointer.shared:
            return [self.let(stored, f"{name}[{x if ok == TRUE else f'select(0, {x}, {ok})'}]") for x in places]
        if not (words := self._tensors.use(pointer, count, stores=False)):
            return [self.let(stored, f"load_{name}({x}, {ok})") for x in places]
        self.line(f"let {(pack := self.name('pack'))} = load{words}_{name}({at}, {ok});")
        return [self.let(stored, x) for x in unpacked(stored, [f"{pack}[{n}]" for n in range(words)])]

    def store(self, pointer: Pointer, at: str, values: Sequence[str], ok: str) -> None:
        name = f"{self._kernel}_{pointer.name}"
        with self.when(ok):
            if not pointer.shared and (words := self._tensors.use(pointer, len(values), stores=True)):
                self.line(
                    f"store{words}_{name}({at}, array<u32, {words}>({', '.join(packed(pointer.stored, values))}));"
                )
                return
            for number, value in enumerate(values):
                place = f"{at} + {number}" if number else at
                self.line(f"{name}[{place}] = {value};" if pointer.shared else f"store_{name}({place}, {value});")

    def barrier(self) -> None:
        self.line("storageBarrier();")
        self.line("workgroupBarrier();")

    def fault(self, bit: int) -> None:
        self.line(f"atomicOr(&{self._kernel}_faults[0], {bit}u);")

    def long(self, value: int) -> str:
        return f"make_i64({value % 2**32}u, {value % 2**64 >> 32}u)"

    @contextmanager
    def kernel(self, name: str, pointers: Sequence[Pointer], shape: LaunchShape) -> Iterator[None]:
        self._kernel = name
        symbols = [f"let {x} = symbol_values[{n // 4}][{n % 4}];" for n, x in enumerate(shape.symbols)]
        if len(shape.symbols) > MOST_SYMBOLS:
            raise UnsupportedError(f"a WebGPU kernel can depend on at most {MOST_SYMBOLS} symbolic sizes")
        self._tensors = Tensors(name, [x for x in pointers if not x.shared], symbols)
        for x in pointers:
            if x.shared:
                self.line(f"var<workgroup> {name}_{x.name}: array<{self.type(x.stored)}, {x.length}>;")
        self.line(f"@compute @workgroup_size({shape.threads})")
        inputs = "@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) member: u32"
        with self.braces(f"fn {name}({inputs})"):
            self.line(f"let task = i32(group.x + group.y * {GRID_WIDTH}u);")
            self.line("let tid = i32(member);")
            for line in symbols:
                self.line(line)
            if not at_most(shape.groups, GRID_WIDTH):
                self.line(f"if (task >= {c_size(shape.groups)}) {{ return; }}")
            yield
        self._tensors.declare(self)
