"""The dialects of CUDA and of the Metal Shading Language. Both are C++, and differ only in how a kernel opens."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from satura.codegen.gpu.dialect import TRUE, Dialect, LaunchShape, Pointer
from satura.codegen.writer import c_size
from satura.ir.dtypes import DType
from satura.ir.tiles.gpu.warpgroups import SWIZZLE_ALIGNMENT


class _Cpp(Dialect):
    def __init__(self) -> None:
        super().__init__()
        self._as_stored: dict[tuple[str, DType], str] = {}  # the stored form of each loaded value, which a copy reuses

    def declare(self, name: str, dtype: DType | None, expression: str, mutable: bool = False) -> None:
        self.line(f"{'' if mutable else 'const '}{self.type(dtype) if dtype else self._int} {name} = {expression};")

    @property
    def _int(self) -> str:
        return "i64" if self.wide else "int"

    def array(self, name: str, dtype: DType, length: int) -> None:
        self.line(f"{self.type(dtype)} {name}[{length}] = {{}};")

    def loop(self, counter: str, condition: str) -> AbstractContextManager[None]:
        return self.braces(f"for ({self._int} {counter} = 0; {condition}; {counter}++)")

    def load(self, pointer: Pointer, at: str, count: int, ok: str) -> list[str]:
        call = f"({pointer.name}, {at}{_unless_true(ok)})"
        name = self.name("pack" if count > 1 else "element")
        self.line(f"const auto {name} = load_{_space(pointer)}{f'_pack<{count}>' * (count > 1)}{call};")
        elements = [f"{name}.at[{number}]" for number in range(count)] if count > 1 else [name]
        values = [_converted("unpack", pointer, x) for x in elements]
        self._as_stored |= {(value, pointer.stored): x for value, x in zip(values, elements, strict=True)}
        return values

    def store(self, pointer: Pointer, at: str, values: Sequence[str], ok: str) -> None:
        elements = (self._as_stored.get((x, pointer.stored)) or _converted("pack", pointer, x) for x in values)
        function, what = f"store_{_space(pointer)}", ", ".join(elements)
        if len(values) > 1:
            function += f"_pack<{len(values)}>"
            what = f"Pack<{pointer.stored.value}_t, {len(values)}>{{{{{what}}}}}"
        self.line(f"{function}({pointer.name}, {at}, {what}{_unless_true(ok)});")

    def barrier(self) -> None:
        self.line("barrier();")

    def fault(self, bit: int) -> None:
        self.line(f"raise_fault(faults, {bit});")

    def long(self, value: int) -> str:
        return f"(i64({value + 1}) - 1)" if value == -(2**63) else f"i64({value})"

    def _symbols(self, shape: LaunchShape) -> None:
        for number, symbol in enumerate(shape.symbols):
            self.declare(str(symbol), None, f"sizes.at[{number}]")

    def _aliases(self, pointers: Sequence[Pointer], shared_space: str = "", global_space: str = "") -> None:
        """Declare the pointers into shared memory and into the bundle."""
        for x in pointers:
            if x.offset is not None:
                kind = f"{shared_space if x.shared else global_space}{x.stored.value}_t *"
                self.line(
                    f"{kind}const {x.name} = ({kind})({'shared' if x.shared else 'bundle'} + {c_size(x.offset)});"
                )


class Cuda(_Cpp):
    divides_quickly = True

    @contextmanager
    def kernel(self, name: str, pointers: Sequence[Pointer], shape: LaunchShape) -> Iterator[None]:
        # One thread may read after a barrier what another wrote, so only read-only arguments are `__restrict__`.
        # Nor are those that an earlier kernel may still be writing, since such a load can move above the wait for it.
        parameters = [
            f"{'const ' * (not x.written)}{x.stored.value}_t *"
            f"{'__restrict__ ' * (x.fixed or not (x.written or shape.overlaps))}{x.name}"
            for x in pointers
            if x.offset is None
        ]
        parameters += ["char *bundle"] * _has_bundle(pointers)
        bounds = f"{shape.threads}, {shape.least_resident}" if shape.least_resident else shape.threads
        head = f'extern "C" __global__ void __launch_bounds__({bounds}) {name}'
        maps = [f"const __grid_constant__ TensorMap map{number}" for number in range(shape.maps or 0)]
        sizes = [f"const Sizes<{len(shape.symbols)}> sizes"] * bool(shape.symbols)
        with self.braces(f"{head}({', '.join([*parameters, 'unsigned *faults', *maps, *sizes])})"):
            self.line(f"extern __shared__ __align__({16 if shape.maps is None else SWIZZLE_ALIGNMENT}) char shared[];")
            self.line(f"const {self._int} task = blockIdx.x, tid = threadIdx.x;")
            self.line("__builtin_assume(task >= 0 && tid >= 0);")  # Their divisions are then shifts.
            if shape.maps is not None:
                self.line("const int warpgroup = warpgroup_number();")
            self._symbols(shape)
            self._aliases(pointers)
            yield


class Metal(_Cpp):
    @contextmanager
    def kernel(self, name: str, pointers: Sequence[Pointer], shape: LaunchShape) -> Iterator[None]:
        buffers = [f"{'' if x.written else 'const '}{x.stored.value}_t *{x.name}" for x in pointers if x.offset is None]
        buffers += [*["char *bundle"] * _has_bundle(pointers), "atomic_uint *faults"]
        self.line(f"kernel void {name}(")
        for number, buffer in enumerate(buffers):
            self.line(f"    device {buffer} [[buffer({number})]],")
        if shape.symbols:
            self.line(f"    constant Sizes<{len(shape.symbols)}> &sizes [[buffer({len(buffers)})]],")
        self.line("    threadgroup char *shared [[threadgroup(0)]],")
        with self.braces(
            "uint group [[threadgroup_position_in_grid]], uint member [[thread_position_in_threadgroup]])"
        ):
            self.line(f"const {self._int} task = group, tid = member;")
            self._symbols(shape)
            self._aliases(pointers, "threadgroup ", "device ")
            yield


def _has_bundle(pointers: Sequence[Pointer]) -> bool:
    return any(not x.shared and x.offset is not None for x in pointers)


def _space(pointer: Pointer) -> str:
    return "shared" if pointer.shared else "global"


def _unless_true(ok: str) -> str:
    return "" if ok == TRUE else f", {ok}"


def _converted(how: str, pointer: Pointer, x: str) -> str:
    return x if pointer.stored.itemsize >= 4 else f"{how}_{pointer.stored.value}({x})"
