"""Prints the vector loads and stores of `expressions.py`: broadcast, contiguous, strided, or lane by lane."""

from dataclasses import dataclass

from satura.codegen.writer import Writer, c_index, c_size
from satura.ir.dtypes import DType
from satura.ir.index import Index, Var, const


@dataclass(frozen=True)
class Access:
    """The elements `pointer[address + offset]`, for each `lane`."""

    pointer: str
    dtype: DType  # in memory
    address: Index
    lane: Var
    offset: str = ""  # a vector of int64 that is only known at run time
    offset_varies: bool = False  # Whether `offset` differs from lane to lane.
    bound: int | None = None  # The length of the memory, if the address can be outside it.
    used: str = ""  # a variable that holds the number of lanes in use, if that is only known at run time

    @property
    def count(self) -> int | str:
        return self.used or self.lane.size

    @property
    def stride(self) -> int | None:
        return None if self.offset_varies else self.address.stride(self.lane)

    def at(self, lane: int) -> str:
        address = c_index(self.address.substitute({self.lane: const(lane)}))
        return f"{address} + LANE_I64({self.offset}, {lane})" if self.offset else address

    @property
    def at_each_lane(self) -> str:
        return c_index(self.address) + (f" + LANE_I64({self.offset}, lane)" if self.offset else "")


def load(out: Writer, access: Access, lanes: int) -> str:
    """A variable with the elements. Lanes past the last one touch no memory."""
    suffix, count, stride = access.dtype.value, access.count, access.stride
    first = f"&{access.pointer}[{access.at(0)}]"
    if stride == 0:
        fast = f"load_splat_{suffix}({first})"
    elif stride == 1:
        fast = f"load_{suffix}({first})" if count == lanes else f"load_part_{suffix}({first}, {count})"
    else:
        fast = f"load_strided_{suffix}({first}, {c_size(stride or 0)}, {count})"
    if stride is not None and access.bound is None:
        return out.let(access.dtype.widened, fast)
    name, bound = out.let(access.dtype.widened, "{0}"), c_size(access.bound or 0)
    if stride is not None:
        ends = dict.fromkeys(access.at(lane) for lane in (0, access.lane.hi))
        out.line(f"if ({' && '.join(f'(uint64_t)({end}) < {bound}' for end in ends)}) {name} = {fast};")
    if stride != 0:
        with out.braces("" if stride is None else "else"):
            out.line(f"{suffix}_t each[LANES] = {{0}};")
            with out.braces(f"for (int64_t lane = 0; lane < {count}; lane++)"):
                out.line(f"int64_t at = {access.at_each_lane};")
                guard = "" if access.bound is None else f"if ((uint64_t)at < {bound}) "
                out.line(f"{guard}each[lane] = {access.pointer}[at];")
            out.line(f"{name} = load_{suffix}(each);")
    return name


def store(out: Writer, access: Access, lanes: int, vector: str) -> None:
    suffix, count, stride = access.dtype.value, access.count, access.stride
    first = f"&{access.pointer}[{access.at(0)}]"
    if stride == 1 and count == lanes:
        out.line(f"store_{suffix}({first}, {vector});")
    elif stride == 1 or count == 1:
        out.line(f"store_part_{suffix}({first}, {vector}, {count});")
    elif stride is not None:
        out.line(f"store_strided_{suffix}({first}, {c_size(stride)}, {vector}, {count});")
    else:
        with out.braces():
            out.line(f"{suffix}_t each[LANES];")
            out.line(f"store_{suffix}(each, {vector});")
            out.line(f"for (int64_t lane = 0; lane < {count}; lane++)")
            out.line(f"  {access.pointer}[{access.at_each_lane}] = each[lane];")


def positions(out: Writer, index: Index, lane: Var, dtype: DType) -> str:
    """An index at each lane, as a vector."""
    suffix, stride = dtype.value, index.stride(lane)
    if stride is None:
        name = out.let(dtype, "{0}")
        each = f"LANE_I64({name}, lane)" if dtype is DType.int64 else f"{name}[lane]"
        out.line(f"for (int64_t lane = 0; lane < {lane.size}; lane++) {each} = {c_index(index)};")
        return name
    start = f"splat_{suffix}({c_index(index.substitute({lane: const(0)}))})"
    steps = f"mul_{suffix}(lane_{suffix}(), splat_{suffix}({c_size(stride)}))"
    return out.let(dtype, f"add_{suffix}({start}, {steps})" if stride else start)
