"""Prints the vector loads and stores of `expressions.py`: broadcast, contiguous, strided, gathered or by lane."""

from collections.abc import Sequence
from dataclasses import dataclass

from satura.codegen.writer import Writer, c_index, c_size
from satura.ir.dtypes import DType
from satura.ir.index import Index, Var, const
from satura.ir.sizes import at_most


@dataclass(frozen=True)
class Offset:
    """The part of an address that is only known at run time."""

    shared: str = ""  # a scalar, for all lanes
    each: str = ""  # a vector, with a further number for each lane
    dtype: DType = DType.int32  # of that vector
    is_regular: bool = False  # Whether its lanes are likely to lie close together.


@dataclass(frozen=True)
class Access:
    """The elements `pointer[address + offset]`, for each `lane`."""

    pointer: str
    dtype: DType  # in memory
    address: Index
    lane: Var
    offset: Offset = Offset()
    size: int = 0  # The length of the memory, if there is an offset.
    bound: int | None = None  # The length of the memory, if the address can be outside it.
    used: str = ""  # a variable that holds the number of lanes in use, if that is only known at run time

    @property
    def count(self) -> int | str:
        return self.used or self.lane.size

    @property
    def stride(self) -> int | None:
        return None if self.offset.each else self.address.stride(self.lane)

    def at(self, lane: int) -> str:
        """A lane's address, without its own part of the offset."""
        address = c_index(self.address.substitute({self.lane: const(lane)}))
        return f"{address} + {self.offset.shared}" if self.offset.shared else address

    @property
    def at_each_lane(self) -> str:
        each = self.offset.each and element(self.offset.each, self.offset.dtype, "lane")
        return " + ".join(filter(None, (c_index(self.address), self.offset.shared, each)))


def element(vector: str, dtype: DType, lane: int | str) -> str:
    """One lane of a vector of integers."""
    return f"LANE_I64({vector}, {lane})" if dtype is DType.int64 else f"{vector}[{lane}]"


def load(out: Writer, access: Access, lanes: int) -> str:
    """A variable with the elements. Lanes past the last one touch no memory."""
    suffix, count, stride = access.dtype.value, access.count, access.stride
    first = f"&{access.pointer}[{access.at(0)}]"
    if stride is None and access.bound is None:
        return out.let(access.dtype.widened, _gathered(out, access))
    if stride == 0:
        fast = f"load_splat_{suffix}({first})"
    elif stride == 1:
        fast = f"load_{suffix}({first})" if count == lanes else f"load_part_{suffix}({first}, {count})"
    else:
        fast = f"load_strided_{suffix}({first}, {c_size(stride or 0)}, {count})"
    if access.bound is None:
        return out.let(access.dtype.widened, fast)
    name, bound = out.let(access.dtype.widened, "{0}"), c_size(access.bound or 0)
    if stride is not None:
        tests = dict.fromkeys(f"(uint64_t)({access.at(lane)}) < {bound}" for lane in (0, access.lane.hi))
        if stride == 1 and at_most(access.lane.size, access.bound):
            tests = {f"(uint64_t)({access.at(0)}) < {c_size(access.bound - access.lane.hi)}": None}
        out.line(f"if (!RARELY(!({' && '.join(tests)}))) {name} = {fast};")
    if stride != 0:
        # A vector that lies wholly outside is common beside a concatenation's parts, and stays zero.
        overlaps = f" if ((uint64_t)({access.at(access.lane.hi)}) < {c_size(access.bound + access.lane.hi)})"
        with out.braces("" if stride is None else "else" + overlaps * (stride == 1)):
            out.line(f"{suffix}_t each[LANES] = {{0}};")
            with out.braces(f"for (int64_t lane = 0; lane < {count}; lane++)"):
                out.line(f"int64_t at = {access.at_each_lane};")
                out.line(f"if ((uint64_t)at < {bound}) each[lane] = {access.pointer}[at];")
            out.line(f"{name} = load_{suffix}(each);")
    return name


def _gathered(out: Writer, access: Access) -> str:
    """The load of elements that no stride leads to."""
    offset, suffix = access.offset, access.dtype.value
    if offset.each and access.lane not in access.address.vars and offset.dtype is DType.int32:
        if offset.is_regular and access.dtype.itemsize <= 4:
            where = f"{access.pointer}, {c_size(access.size)}, {access.at(0)}"
            return f"load_nearby_{suffix}({where}, {offset.each}, {access.count})"
        return f"load_gathered_{suffix}({access.pointer}, {access.at(0)}, {offset.each}, {access.count})"
    places = out.name("places")
    out.line(f"int64_t {places}[LANES] = {{0}};")
    out.line(f"UNROLL for (int64_t lane = 0; lane < {access.lane.size}; lane++)")
    out.line(f"  {places}[lane] = {access.at_each_lane};")
    return f"load_listed_{suffix}({access.pointer}, {places}, {access.count})"


def store(out: Writer, access: Access, lanes: int, vector: str, is_streamed: bool) -> None:
    suffix, count, stride = access.dtype.value, access.count, access.stride
    first = f"&{access.pointer}[{access.at(0)}]"
    if stride == 1 and count == lanes:
        out.line(f"{'stream' if is_streamed else 'store'}_{suffix}({first}, {vector});")
    elif stride == 1 or (count == 1 and not access.offset.each):
        out.line(f"store_part_{suffix}({first}, {vector}, {count});")
    elif stride is not None:
        out.line(f"store_strided_{suffix}({first}, {c_size(stride)}, {vector}, {count});")
    else:
        with out.braces():
            out.line(f"{suffix}_t each[LANES];")
            out.line(f"store_{suffix}(each, {vector});")
            out.line(f"for (int64_t lane = 0; lane < {count}; lane++)")
            out.line(f"  {access.pointer}[{access.at_each_lane}] = each[lane];")


def are_side_by_side(rows: Sequence[Access]) -> bool:
    """Whether each of these vectors starts one element after the one before."""
    return all(row.address is rows[0].address + at for at, row in enumerate(rows))


def load_square(out: Writer, first: Access, height: int, lanes: int) -> str:
    """An array with the vectors of `height` such rows."""
    suffix, count = first.dtype.value, first.lane.size
    starts = [f"&{first.pointer}[{first.at(lane)}]" for lane in range(count)]
    if first.bound is not None:
        start, apart, spare = out.name("start"), out.name("apart"), out.name("spare")
        bound, stride = c_size(first.bound), c_size(first.stride or 0)
        corners = (f"{first.at(lane)} + {row}" for lane in (0, count - 1) for row in (0, height - 1))
        out.line(f"{suffix}_t {spare}[LANES * LANES], *{start} = {spare};")
        out.line(f"int64_t {apart} = LANES;")
        with out.braces(f"if ({' && '.join(f'(uint64_t)({x}) < {bound}' for x in corners)})"):
            out.line(f"{start} = {starts[0]}, {apart} = {stride};")
        out.line(f"else copy_square({spare}, {first.pointer}, sizeof *{spare}, {bound}, {first.at(0)}, {stride});")
        starts = [f"{start} + {lane} * {apart}" for lane in range(count)]
    loads = (f"load_{suffix}({x})" if height == lanes else f"load_part_{suffix}({x}, {height})" for x in starts)
    out.line(f"vf32 {(square := out.name('square'))}[LANES] = {{{', '.join(loads)}}};")
    out.line(f"transpose_f32({square});")
    return square


def store_across(out: Writer, first: Access, rows: Sequence[str]) -> None:
    where = f"&{first.pointer}[{first.at(0)}], {c_size(first.stride or 0)}"
    out.line(f"store_across_f32({where}, (vf32[4]){{{', '.join(rows)}}}, {len(rows)}, {first.count});")


def positions(out: Writer, index: Index, lane: Var, dtype: DType) -> str:
    """An index at each lane, as a vector."""
    suffix, stride = dtype.value, index.stride(lane)
    if stride is None:
        name = out.let(dtype, "{0}")
        each = element(name, dtype, "lane")
        out.line(f"for (int64_t lane = 0; lane < {lane.size}; lane++) {each} = {c_index(index)};")
        return name
    start = f"splat_{suffix}({c_index(index.substitute({lane: const(0)}))})"
    steps = f"mul_{suffix}(lane_{suffix}(), splat_{suffix}({c_size(stride)}))"
    return out.let(dtype, f"add_{suffix}({start}, {steps})" if stride else start)
