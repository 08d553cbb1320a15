"""The dialect of WGSL. Its buffers hold only 32-bit words and cannot be passed, so each gets its own accessors."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from satura.codegen.gpu.dialect import TRUE, Dialect, LaunchShape, Pointer
from satura.codegen.writer import c_size
from satura.errors import UnsupportedError
from satura.ir.dtypes import DType
from satura.ir.sizes import at_most, symbols_in

GRID_WIDTH = 65535  # Every adapter takes this many groups along one dimension of a dispatch.
MOST_SYMBOLS = 64  # that the prelude's `symbol_values` holds


class Wgsl(Dialect):
    _kernel = ""  # Variables at the top of a module take its name as a prefix.
    _symbols: Sequence[str] = ()  # the lines that declare its symbols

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
        return [self.let(stored, f"load_{name}({x}, {ok})") for x in places]

    def store(self, pointer: Pointer, at: str, values: Sequence[str], ok: str) -> None:
        name = f"{self._kernel}_{pointer.name}"
        with self.when(ok):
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
        self._symbols = [f"let {x} = symbol_values[{n // 4}][{n % 4}];" for n, x in enumerate(shape.symbols)]
        if len(shape.symbols) > MOST_SYMBOLS:
            raise UnsupportedError(f"a WebGPU kernel can depend on at most {MOST_SYMBOLS} symbolic sizes")
        tensors = [x for x in pointers if not x.shared]
        bindings = {x.name: [x] for x in tensors if x.offset is None}
        bindings |= {"bundle": bundled} if (bundled := [x for x in tensors if x.offset is not None]) else {}
        for number, (binding, members) in enumerate([*bindings.items(), ("faults", [])]):
            # Threads that write parts of one word must not undo each other's.
            atomic = not members or any(x.written and x.stored.itemsize < 4 for x in members)
            words = "atomic<u32>" if atomic else "u32"
            self.line(f"@group(0) @binding({number}) var<storage, read_write> {name}_{binding}: array<{words}>;")
            for x in members:
                self._accessors(x, f"{name}_{binding}", atomic)
        for x in pointers:
            if x.shared:
                self.line(f"var<workgroup> {name}_{x.name}: array<{self.type(x.stored)}, {x.length}>;")
        self.line(f"@compute @workgroup_size({shape.threads})")
        inputs = "@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) member: u32"
        with self.braces(f"fn {name}({inputs})"):
            self.line(f"let task = i32(group.x + group.y * {GRID_WIDTH}u);")
            self.line("let tid = i32(member);")
            for line in self._symbols:
                self.line(line)
            if not at_most(shape.groups, GRID_WIDTH):
                self.line(f"if (task >= {c_size(shape.groups)}) {{ return; }}")
            yield

    def _accessors(self, pointer: Pointer, binding: str, atomic: bool) -> None:
        stored, kind, bits = pointer.stored, self.type(pointer.stored), 8 * pointer.stored.itemsize

        def word(at: str) -> str:
            return f"{binding}[{at}{f' + {c_size(pointer.offset // 4)}' if pointer.offset else ''}]"

        def read(at: str) -> str:
            return f"atomicLoad(&{word(at)})" if atomic else word(at)

        def write(at: str, value: str) -> str:
            return f"atomicStore(&{word(at)}, {value});" if atomic else f"{word(at)} = {value};"

        if bits == 64:
            loaded, stores = (
                f"make_i64({read('2 * i')}, {read('2 * i + 1')})",
                [write("2 * i", "x.x"), write("2 * i + 1", "x.y")],
            )
        elif bits == 32:
            loaded, stores = f"bitcast<{kind}>({read('i')})", [write("i", "bitcast<u32>(x)")]
        else:
            at, shift, mask = f"i / {32 // bits}", f"u32(i % {32 // bits} * {bits})", f"{2**bits - 1}u"
            part = f"(({read(at)} >> {shift}) & {mask})"
            signed = f"(bitcast<i32>({part} << {32 - bits}u) >> {32 - bits}u)"
            unpacked = {DType.bool: f"{part} != 0u", DType.uint8: f"i32{part}"}
            loaded = f"unpack_{stored.value}{part}" if stored.is_float else unpacked.get(stored, signed)
            value = f"pack_{stored.value}(x)" if stored.is_float else "u32(x)" if kind == "bool" else "bitcast<u32>(x)"
            stores = [
                f"atomicAnd(&{word(at)}, ~({mask} << {shift}));",
                f"atomicOr(&{word(at)}, ({value} & {mask}) << {shift});",
            ]
        name = f"{self._kernel}_{pointer.name}"
        symbols = self._symbols if symbols_in(pointer.offset or 0) else []
        with self.braces(f"fn load_{name}(at: i32, ok: bool) -> {kind}"):
            for line in symbols:
                self.line(line)
            self.line("let i = select(0, at, ok);")
            self.line(f"return select({kind}(), {loaded}, ok);")
        if pointer.written:
            with self.braces(f"fn store_{name}(i: i32, x: {kind})"):
                for line in (*symbols, *stores):
                    self.line(line)
