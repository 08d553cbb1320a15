"""Declares the tensors of a WGSL kernel, for wgsl.py. Buffers hold only 32-bit words or vectors of them, and cannot be
passed, so each tensor gets accessors of its own. They are written after the kernel, when its accesses are known."""

from collections import defaultdict
from collections.abc import Sequence

from satura.codegen.gpu.dialect import Dialect, Pointer
from satura.codegen.writer import c_size
from satura.ir.dtypes import DType
from satura.ir.sizes import symbols_in

_ELEMENTS = 0  # stands for the words of an access that goes element by element


def _decoded(stored: DType, word: str, shift: str) -> str:
    """The element at a bit of a word."""
    bits = 8 * stored.itemsize
    if bits == 32:
        return f"bitcast<{stored.value}>({word})"
    part = f"(({word} >> {shift}) & {2**bits - 1}u)"
    signed = f"(bitcast<i32>({part} << {32 - bits}u) >> {32 - bits}u)"
    others = {DType.bool: f"{part} != 0u", DType.uint8: f"i32{part}"}
    return f"unpack_{stored.value}{part}" if stored.is_float else others.get(stored, signed)


def _encoded(stored: DType, value: str, shift: str) -> str:
    if stored.itemsize == 4:
        return f"bitcast<u32>({value})"
    bits = f"pack_{stored.value}" if stored.is_float else "u32" if stored is DType.bool else "bitcast<u32>"
    return f"(({bits}({value}) & {2 ** (8 * stored.itemsize) - 1}u) << {shift})"


def unpacked(stored: DType, words: Sequence[str]) -> list[str]:
    if stored.itemsize == 8:
        return [f"make_i64({low}, {high})" for low, high in zip(words[::2], words[1::2], strict=True)]
    return [_decoded(stored, word, f"{bit}u") for word in words for bit in range(0, 32, 8 * stored.itemsize)]


def packed(stored: DType, values: Sequence[str]) -> list[str]:
    if stored.itemsize == 8:
        return [f"{value}.{half}" for value in values for half in "xy"]
    each = 4 // stored.itemsize
    parts = [_encoded(stored, value, f"{at % each * 32 // each}u") for at, value in enumerate(values)]
    return [" | ".join(parts[first : first + each]) for first in range(0, len(parts), each)]


class Tensors:
    def __init__(self, kernel: str, pointers: Sequence[Pointer], symbols: Sequence[str]) -> None:
        """`symbols` are the lines that declare those of the kernel."""
        self._kernel, self._symbols = kernel, symbols
        self._bindings = {x.name: [x] for x in pointers if x.offset is None}
        self._bindings |= {"bundle": bundled} if (bundled := [x for x in pointers if x.offset is not None]) else {}
        self._accesses = defaultdict[Pointer, set[tuple[int, bool]]](set)

    def use(self, pointer: Pointer, count: int, stores: bool) -> int:
        """Note an access to adjacent elements. Gives the words that it moves at once, or 0 if it goes one by one."""
        words = count * pointer.stored.itemsize // 4 if count > 1 else _ELEMENTS
        self._accesses[pointer].add((words, stores))
        return words

    def declare(self, out: Dialect) -> None:
        for number, (name, members) in enumerate([*self._bindings.items(), ("faults", [])]):
            uses = [(x, *access) for x in members for access in sorted(self._accesses[x])]
            # Threads that write parts of one word must not undo each other's. Nor may they write parts of a vector.
            atomic = not members or any(stores and not words and x.stored.itemsize < 4 for x, words, stores in uses)
            unit = max(1, min((words for _, words, _ in uses), default=1))
            kind = "atomic<u32>" if atomic else "u32" if unit == 1 else f"vec{unit}<u32>"
            binding = _Binding(f"{self._kernel}_{name}", unit, atomic)
            out.line(f"@group(0) @binding({number}) var<storage, read_write> {binding.name}: array<{kind}>;")
            for pointer, words, stores in uses:
                self._accessor(out, binding, pointer, words, stores)

    def _accessor(self, out: Dialect, binding: "_Binding", pointer: Pointer, words: int, stores: bool) -> None:
        stored, name = pointer.stored, f"{words or ''}_{self._kernel}_{pointer.name}"
        kind = f"array<u32, {words}>" if words else out.type(stored)
        head = f"fn store{name}(i: i32, x: {kind})" if stores else f"fn load{name}(at: i32, ok: bool) -> {kind}"
        each = 4 * binding.unit // stored.itemsize
        start = f"i / {each}" if each > 1 else "i" if each else "2 * i"
        start += f" + {c_size(pointer.offset // (4 * binding.unit))}" if pointer.offset else ""
        with out.braces(head):
            for line in self._symbols if symbols_in(pointer.offset or 0) else ():
                out.line(line)
            out.line(f"let first = {start};" if stores else f"let i = select(0, at, ok); let first = {start};")
            count, shift = words or -(-stored.itemsize // 4), f"u32(i % {each} * {8 * stored.itemsize})"
            is_part = not words and stored.itemsize < 4
            if stores and is_part:
                out.line(f"atomicAnd(&{binding.name}[first], ~({2 ** (8 * stored.itemsize) - 1}u << {shift}));")
                out.line(f"atomicOr(&{binding.name}[first], {_encoded(stored, 'x', shift)});")
            elif stores:
                binding.write(out, [f"x[{n}]" for n in range(words)] or packed(stored, ["x"]))
            elif words:
                out.line(f"return {kind}({', '.join(f'select(0u, {x}, ok)' for x in binding.read(out, count))});")
            else:
                read = binding.read(out, count)
                value = _decoded(stored, read[0], shift) if is_part else unpacked(stored, read)[0]
                out.line(f"return select({kind}(), {value}, ok);")


class _Binding:
    """An array whose elements have `unit` words. Accesses start at its element `first`."""

    def __init__(self, name: str, unit: int, atomic: bool) -> None:
        self.name, self.unit, self._atomic = name, unit, atomic

    def _places(self, words: int) -> list[str]:
        return [f"{self.name}[first{f' + {n}' if n else ''}]" for n in range(words // self.unit)]

    def read(self, out: Dialect, words: int) -> list[str]:
        for number, place in enumerate(self._places(words)):
            out.line(f"let read{number} = {f'atomicLoad(&{place})' if self._atomic else place};")
        return [f"read{n // self.unit}{f'[{n % self.unit}]' if self.unit > 1 else ''}" for n in range(words)]

    def write(self, out: Dialect, words: Sequence[str]) -> None:
        for number, place in enumerate(self._places(len(words))):
            own = ", ".join(words[number * self.unit :][: self.unit])
            value = own if self.unit == 1 else f"vec{self.unit}({own})"
            out.line(f"atomicStore(&{place}, {value});" if self._atomic else f"{place} = {value};")
