"""One compiled form of an ONNX model, and the calls that it serves. `CompiledModel` keeps a few of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from satura.compiler import pipeline, saved, segmented
from satura.compiler.segmented import Runnable, SegmentedGraph
from satura.frontends.onnx.lowering import Lowered, Nesting, unflatten
from satura.ir.dtypes import Array, DType, numpy_dtype
from satura.ir.graph.nodes import Shape
from satura.ir.graph.specialise import shape_at, solve
from satura.ir.sizes import hint
from satura.onnx.decoders import cache_lengths, tuned_for_steps
from satura.options import Options
from satura.plan.plan import why_unserved
from satura.runtime.segmented import Generator

Signature = tuple[tuple[str, ...], Nesting]  # the names of the inputs that were given, and their nesting


@dataclass(frozen=True, eq=False)
class ModelPlan:
    """The model for a range of sizes, and for one set of values of the inputs that were read while compiling."""

    signature: Signature
    static: Mapping[int, tuple[str, bytes]]  # the name and the value of each such input, by position
    arguments: tuple[saved.Argument, ...]
    outputs: tuple[tuple[Shape, str], ...]  # each with its outer type, as in `saved.Result`
    results: Nesting
    symbol_names: tuple[str, ...]
    growing: frozenset[str]  # the names of the dims that a decoder's cache grows along
    compiled: pipeline.CompiledGraph | SegmentedGraph
    runnable: Runnable

    def sizes_for(self, signature: Signature, given: Sequence[Array]) -> list[int] | None:
        """The values of its symbols, or None if it does not serve these inputs."""
        if signature != self.signature or any(given[at].tobytes() != x for at, (_, x) in self.static.items()):
            return None
        shapes, found, sizes = [x.shape for x in self.arguments], [x.shape for x in given], []
        if self.runnable.plan.symbols:
            sizes = solve(shapes, found)
            shapes = [shape_at(shape, sizes) for shape in shapes]
        return sizes if shapes == found and not why_unserved(self.runnable.plan, sizes) else None

    def run(self, given: Sequence[Array], sizes: Sequence[int], generator: Generator) -> list[Array]:
        addresses = [array.ctypes.data for array in given]
        outputs, _ = segmented.run(self.runnable, self.compiled.summary, addresses, sizes, generator)
        return [x.view(numpy_dtype(outer)) if outer else x for x, (_, outer) in zip(outputs, self.outputs, strict=True)]

    @property
    def flags(self) -> dict[str, bool]:
        """The inputs of one bool that it was made for."""
        is_flag = [x.dtype is DType.bool and prod(x.shape) == 1 for x in self.arguments]
        return {name: any(value) for at, (name, value) in self.static.items() if is_flag[at]}

    @property
    def is_for_empty(self) -> bool:
        return any(0 in x.shape for x in self.arguments)

    def program(self) -> saved.Program:
        views = [
            saved.Result(at, shape, tuple(prod(shape[dim + 1 :]) for dim in range(len(shape))), 0, outer)
            for at, (shape, outer) in enumerate(self.outputs)
        ]
        results = unflatten(views, self.results)
        bare = results[0] if len(results) == 1 else results
        inputs, nesting = self.signature  # The arrays of a sequence come one by one, so they have no names.
        names = saved.Names(inputs if all(isinstance(at, int) for at in nesting) else (), self.symbol_names)
        values = {at: data for at, (_, data) in self.static.items()}
        interface = saved.described(self.runnable, self.arguments, bare, self.compiled.summary, names, values)
        return saved.Program(self.runnable, interface)


def compile_plan(signature: Signature, lowered: Lowered, options: Options, shapes_only: bool = False) -> ModelPlan:
    graph, values = lowered.graph, lowered.arrays
    growing = frozenset(lowered.names[x.number] for x in cache_lengths(graph))
    graph = tuned_for_steps(
        graph, None if shapes_only else solve([x.shape for x in graph.inputs], [x.shape for x in values])
    )
    compiled: pipeline.CompiledGraph | SegmentedGraph
    if graph.decided or lowered.draws:
        compiled = segmented.compile_segments(graph, options, lowered.draws)
    else:
        # The search runs the graph at the hints, so it can use the caller's inputs only if they have those sizes.
        fit = not shapes_only and all(tuple(map(hint, x.shape)) == values[x.position].shape for x in graph.inputs)
        compiled = pipeline.compile_graph(graph, options, (lambda: values) if fit else None)
    runnable = compiled.bind({x.position: values[x.position] for x in graph.inputs if x.frozen})
    fed = zip(graph.inputs, lowered.outer_inputs, strict=False)
    arguments = tuple(
        saved.Argument(x.shape, x.dtype, x.position, tuple(range(len(x.shape))), outer) for x, outer in fed
    )
    outputs = tuple((x.shape, outer) for x, outer in zip(graph.outputs, lowered.outer_outputs, strict=False))
    static = {at: (name, values[at].tobytes()) for at, name in lowered.static.items()}
    return ModelPlan(signature, static, arguments, outputs, lowered.results, lowered.names, growing, compiled, runnable)
