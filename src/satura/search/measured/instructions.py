"""Tests matrix instructions on the user's own GPU, and gives the search a device with only those that pass.
The pipeline calls it. Small products go through all of the compiler, and are checked against the reference."""

import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from math import inf

from satura.composite import linalg, views
from satura.errors import SaturaError
from satura.ir.dtypes import DType
from satura.ir.functions import DOTS
from satura.ir.graph.nodes import Binary, Graph, Input, Reduce, Unary, walk
from satura.ir.tiles.gpu.instructions import INSTRUCTIONS, Instruction
from satura.ir.tiles.gpu.program import GpuProgram
from satura.ir.tiles.nests import Buffer
from satura.ir.values.nodes import Apply, Value
from satura.plan.linking import link_alone
from satura.plan.plan import Plan
from satura.search.backends import build_binary, can_be_timed, generate_source
from satura.search.cache import store
from satura.search.cache.keys import compiler_key, digest, hardware_key
from satura.search.measured.harness import Harness
from satura.search.measured.worker import NoDeviceError, Worker, WorkerError
from satura.search.modelled.evolution import ModelledSearch
from satura.targets.device import Device
from satura.targets.host import host

_ROWS, _DEPTH, _COLUMNS = 136, 328, 152  # Tiles are ragged, and rows as aligned as a bulk copy needs.
_LONG = 2048  # A compiler unrolls a loop of many whole tiles, and only a full pipeline shows a missing wait.
_DRAWS = 60
_SECONDS = 60.0

_verdicts: dict[str, bool] = {}


def with_proven_instructions(device: Device, graph: Graph, lossy: bool, rounds: bool = False) -> Device:
    """An instruction that the graph has no use for is not tested. A pass is remembered in the cache's folder.

    `lossy` allows those that round their factors, and `rounds` says that products may be rounded to bytes.
    """
    if not (gpu := device.gpu) or not can_be_timed(device):
        return device
    nodes = walk(graph.outputs)
    dtypes = {x.dtype for x in nodes} if any(isinstance(x, Reduce) for x in nodes) else set()

    def has_use(row: Instruction) -> bool:
        return row.stored in dtypes if row.term == "mul" else rounds or not dtypes.isdisjoint(DOTS[row.term])

    def proven(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in names if not has_use(INSTRUCTIONS[name]) or _passes(name, device))

    rounding = proven(gpu.lossy_matrix) if lossy else gpu.lossy_matrix
    return replace(device, gpu=replace(gpu, matrix=proven(gpu.matrix), lossy_matrix=rounding))


def _passes(name: str, device: Device) -> bool:
    assert device.gpu
    alone = replace(device, gpu=replace(device.gpu, matrix=(name,)))
    key = digest(f"{hardware_key(alone)} {compiler_key(alone)}")
    if key not in _verdicts:
        mark = store.location().parent / "instructions" / key
        fault = "" if mark.exists() else fault_of(name, alone)
        if fault:
            message = f"the instruction {name!r} failed its test on {device.name}, and is not used: it {fault}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        else:
            with suppress(OSError):  # The next process then tests it again.
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
        _verdicts[key] = not fault
    return _verdicts[key]


def fault_of(name: str, device: Device) -> str:
    """What goes wrong on a device that has only this instruction, if anything."""

    def built(body: Graph, program: GpuProgram) -> tuple[Graph, Plan]:
        binary = generate_source(program, len(body.inputs + body.outputs), device)
        return body, link_alone(body, build_binary(binary, device), device.target)

    with closing(Worker()) as worker, ThreadPoolExecutor(host().cores) as pool:
        worker.start()
        try:
            for future in [pool.submit(built, *each) for each in _programs(INSTRUCTIONS[name], device)]:
                body, plan = future.result()
                try:
                    worker.call("begin", body, device, 0, timeout=_SECONDS)
                    passed = worker.call("check", name, plan, timeout=_SECONDS)
                except NoDeviceError:  # This process would run such kernels in any case.
                    passed = Harness(body, device, 0).check(name, plan)
                if not passed:
                    return "gave a wrong answer"
        except (WorkerError, SaturaError) as error:
            return str(error) if isinstance(error, WorkerError) else f"raised {error!r}"
    return ""


def _programs(row: Instruction, device: Device) -> Iterator[tuple[Graph, GpuProgram]]:
    """Drawn programs that between them use the instruction in all the ways that any of the draws does."""
    covered: set[object] = set()
    for body in _products(row.stored) if row.term == "mul" else _dot_products(row):
        search = ModelledSearch(body, device)
        moves = next(iter(search.moves.values()))
        drawn = filter(None, (search.evaluate(moves.seed()) for _ in range(_DRAWS)))
        ways = [(_ways(x.program), x.program) for x in drawn if x.seconds < inf and isinstance(x.program, GpuProgram)]
        while (best := max(ways, key=lambda each: len(each[0] - covered)))[0] - covered:
            covered |= best[0]
            yield body, best[1]
    assert covered, "no drawn program uses the instruction"


def _products(stored: DType) -> Iterator[Graph]:
    """Factors that are contiguous along either axis, and a left one that an earlier product leaves in registers."""
    for turned in (False, True):
        shapes = [(2, _DEPTH, outer) if turned else (outer, _DEPTH) for outer in (_ROWS, _COLUMNS)]
        a, b = (Input(at, shape, stored, False) for at, shape in enumerate(shapes))
        left, right = (views.transpose(a, -1, -2), b) if turned else (a, views.transpose(b, -1, -2))
        yield Graph((a, b), (linalg.matmul(left, right),))
    a, b = (Input(at, shape, stored, False) for at, shape in enumerate([(_ROWS, 256), (256, _COLUMNS - 4)]))
    yield Graph((a, b), (linalg.matmul(a, b),))  # These rows are not aligned for a bulk copy.
    a, b = (Input(at, (_ROWS, _LONG), stored, False) for at in range(2))
    yield Graph((a, b), (linalg.matmul(a, views.transpose(b, -1, -2)),))
    a, b, c = (Input(at, shape, stored, False) for at, shape in enumerate([(_ROWS, 32), (32, _DEPTH), (_DEPTH, 48)]))
    yield Graph((a, b, c), (linalg.matmul(Unary("abs", linalg.matmul(a, b)), c),))


def _dot_products(row: Instruction) -> Iterator[Graph]:
    """With a single row, the instruction for two words is used in place of that for matrices."""
    for rows in (_ROWS, 1):
        a, b = (Input(at, (outer, _DEPTH), row.stored, False) for at, outer in enumerate((rows, _COLUMNS)))
        sides = (views.place(x, (rows, _COLUMNS, _DEPTH), [dim, 2]) for dim, x in enumerate((a, b)))
        yield Graph((a, b), (Reduce("add", Binary(row.term, *sides), (2,)),))


def _ways(program: GpuProgram) -> set[object]:
    """For each factor of a matrix instruction: which one it is, how it lies, and how it gets there."""
    terms = ((x, layout) for block, layout in program.tilings.items() for x in block.values if isinstance(x, Apply))
    found: set[object] = {x.fn for x, layout in terms if x.fn in DOTS and not layout.matrix}
    fillers: dict[Value, object] = {
        block.target: (block in program.ahead, block in program.bulk) for block in program.tilings
    }
    for block, matrix in ((block, layout.matrix) for block, layout in program.tilings.items() if layout.matrix):
        for factor, outer, depth in matrix.operands(block):
            alloc = program.shared.get(factor) if isinstance(factor, Buffer) else None
            turned = alloc and alloc.address.stride(depth) != 1
            found.add(("side", outer is matrix.rows, turned))
            is_first = matrix.instruction.term != "mul" and factor is block.folds[0].x.operands[0]
            found.add(("unsigned", outer is matrix.rows, is_first))
            found.add(("swizzle", alloc and alloc.swizzle and alloc.swizzle.width, turned))
            found.add(("copy", fillers.get(factor), block in program.lagging))
            found.add(("long", depth.size == _LONG and block in program.lagging))
    return found
