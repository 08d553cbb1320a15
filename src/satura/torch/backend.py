"""The `torch.compile` back end. Dynamo passes it an FX graph and gets a callable: AOTAutograd traces the graph to
functional ATen graphs, and an `AtenRunner` runs each of those.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import fx
from torch._dynamo import config, symbolic_convert
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch._aot_autograd.schemas import MutationType, OutputType, ViewAndMutationMeta
from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func  # type: ignore[attr-defined]
from torch._guards import TracingContext
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from satura.compiler import recording
from satura.errors import OptionError, first_line
from satura.frontends.torch.partition import failure
from satura.options import Options
from satura.search.garbage import without_full_collection
from satura.torch import frozen, recomputing, watcher
from satura.torch.direct import computes_nothing
from satura.torch.fallback import report_fallback
from satura.torch.runner import AtenRunner
from satura.torch.substitutes import with_substitutes

Compiled = Callable[..., Any]

# By raising one of these, a back end tells Dynamo to trace again, or to break the graph.
_DYNAMO_SIGNALS = (
    TorchDynamoException,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedFakeTensorException,
    fake_tensor.UnsupportedOperatorException,
)


def backend(
    gm: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Compiled:
    """What `torch.compile(..., backend="satura")` calls.

    Dynamo wraps whatever is raised here in an error of its own. So this only traces, and the
    result compiles, or raises, when it is first called.
    """
    try:
        if mode is not None:
            raise OptionError(f"Satura has no mode {mode!r}; pass options instead")
        parsed = Options.parse(options or {}, under_torch_compile=True)
    except OptionError as error:
        return _raising(error)
    _omit_profiler_range()
    if not any(isinstance(x, list | tuple | dict) for x in example_inputs):
        return _compile(gm, example_inputs, parsed)

    # Compiled autograd passes its tensors in a list. PyTorch's wrapper flattens that, and calls with one list.
    def compile_flat(flat: Any, inputs: Sequence[Any]) -> Compiled:
        compiled = _compile(flat, inputs, parsed)
        return lambda args: compiled(*args)

    return flatten_graph_inputs(with_substitutes(gm), example_inputs, compile_flat)


def _compile(gm: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Compiled:
    try:
        compiled, mutates = _trace(gm, inputs, options)
    except GuardOnDataDependentSymNode as error:
        op = re.search(r"While executing .*?target=([\w.]+)", str(error))
        return _eager(gm, f"a graph with {op[1] if op else 'an op'} (sizes that depend on data)", options)
    except _DYNAMO_SIGNALS:
        raise
    except Exception as fault:
        return _eager(gm, "a graph", options, fault)
    if mutates:
        compiled = _guard_aliasing(gm, inputs, compiled, options)
    dual = _eager(gm, "a graph whose arguments carry forward-mode tangents", options)
    cause = _graph_break(gm)

    # Dynamo neither sees a tangent nor guards against one, and compiled code would drop it.
    def run(*args: Any) -> Any:
        if recorder := recording.current.get():
            recorder.note_dynamo(cause)
        if forward_ad._current_level >= 0 and any(map(_has_tangent, args)):
            return dual(*args)
        return compiled(*args)

    return run


def _graph_break(gm: fx.GraphModule) -> str:
    """Where and why Dynamo ended the graph, if it did so before the end of the function."""
    ending = getattr(gm, "compile_subgraph_reason", None)
    if ending is None or not ending.graph_break:
        return ""
    explained = re.search(r"Explanation: (.+)", ending.reason)
    where = "".join(f"{Path(frame.filename).name}:{frame.lineno}: " for frame in ending.user_stack[-1:])
    if ending.reason.startswith("generic_jump"):
        return where + "a branch depends on a tensor's value"
    return where + first_line(explained[1] if explained else ending.reason)


def _has_tangent(arg: Any) -> bool:
    return isinstance(arg, torch.Tensor) and forward_ad.unpack_dual(arg).tangent is not None  # type: ignore[no-untyped-call]


def _omit_profiler_range() -> None:
    """Stop Dynamo from opening a profiler range in every call of the frame that it is compiling, profiled or not."""
    if frame := getattr(symbolic_convert.tls, "current_tx", None):
        patches = ExitStack()
        patches.enter_context(config.patch(record_runtime_overhead=False))
        frame.output.add_cleanup_hook(patches.close)


def _raising(error: Exception) -> Compiled:
    def run(*_: Any) -> NoReturn:
        raise error

    return run


def _eager(gm: fx.GraphModule, what: str, options: Options, fault: Exception | None = None) -> Compiled:
    """`gm` as PyTorch runs it. The first call reports that `what` was not compiled."""
    told = False

    def run(*args: Any) -> Any:
        nonlocal told
        if not told:
            report_fallback(what, options, fault=fault)
            told = True
        if recorder := recording.current.get():
            recorder.note_dynamo("")
            why = failure(fault) if fault else f"Satura cannot compile {what}"
            return watcher.eagerly(recorder, "a whole graph", "", why, partial(gm, *args))
        return gm(*args)

    return run


@without_full_collection()
def _trace(gm: fx.GraphModule, inputs: Sequence[Any], options: Options) -> tuple[Compiled, bool]:
    """The compiled function, and whether it writes to its arguments."""
    direct: Compiled | None = None  # What can be called without AOTAutograd's wrappers.
    mutates = False

    def metadata() -> ViewAndMutationMeta | None:
        nonlocal mutates
        context = TracingContext.try_get()
        meta = context.fw_metadata if context else None
        mutates = meta is None or bool(_mutated(meta))
        return meta

    def for_forward(module: fx.GraphModule, _: Sequence[Any]) -> Compiled:
        if meta := metadata():
            meta.bw_donated_idxs = []  # No saved tensor is written over, so `retain_graph` need not be refused.
        runner = AtenRunner(module, options)

        def run(*args: Any) -> Sequence[Any]:
            frozen.mark_trained(arg for arg in args if isinstance(arg, torch.nn.Parameter) and arg.requires_grad)
            return runner(*args)

        return make_boxed_func(run)

    def for_backward(module: fx.GraphModule, _: Sequence[Any]) -> Any:
        runner = AtenRunner(module, options)
        # Autograd may call this while Dynamo is watching. Hooks on saved tensors may have changed their strides.
        return torch.compiler.disable(make_boxed_func(lambda *args: runner.specialise(args).interpret(args)))  # type: ignore[no-untyped-call]

    def for_inference(module: fx.GraphModule, examples: Sequence[Any]) -> Compiled:
        nonlocal direct
        meta, weights = metadata(), []
        if meta and options.freeze:
            mutated = _mutated(meta)
            weights = [n for n in meta.static_input_indices if n not in mutated and n < len(examples)]
        runner = AtenRunner(module, options, weights)
        if not mutates and isinstance(gm, fx.GraphModule) and computes_nothing(module.graph):
            direct = gm.forward
        elif meta and len(examples) == len(inputs) and _needs_no_wrappers(meta, inputs):
            direct = runner.__call__
        return make_boxed_func(runner.__call__)

    trains = torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs)
    wrapped = aot_module_simplified(
        with_substitutes(gm) if isinstance(gm, fx.GraphModule) else gm,
        inputs,
        fw_compiler=for_forward,  # type: ignore[arg-type]
        bw_compiler=for_backward,  # type: ignore[arg-type]
        inference_compiler=for_inference,  # type: ignore[arg-type]
        partition_fn=recomputing.partition,
        keep_inference_input_mutations=not trains,  # They end the graph as copies, which become the core's updates.
    )
    return direct or wrapped, mutates


def _mutated(meta: ViewAndMutationMeta) -> set[int]:
    return {n for n, info in enumerate(meta.input_info) if info.mutation_type is not MutationType.NOT_MUTATED}


def _needs_no_wrappers(meta: ViewAndMutationMeta, inputs: Sequence[Any]) -> bool:
    """Whether AOTAutograd's wrappers would only pass arguments and results through."""
    plain = (torch.Tensor, torch.nn.Parameter)
    return (
        not meta.mutated_inp_runtime_indices
        and not meta.tokens
        and meta.grad_enabled_mutation is None
        and all(info.output_type in (OutputType.non_alias, OutputType.unsafe_view_alias) for info in meta.output_info)
        and all(type(arg) in plain for arg in inputs if isinstance(arg, torch.Tensor))
        and not any(hasattr(info.raw_type, "__tensor_flatten__") for info in meta.output_info)
    )


def _aliasing(args: Sequence[Any]) -> tuple[Any, ...]:
    """The groups of arguments that share a storage, each with its position and its geometry."""
    groups: dict[int, list[int]] = {}
    for position, arg in enumerate(args):
        if isinstance(arg, torch.Tensor) and arg.layout is torch.strided:
            groups.setdefault(arg.untyped_storage()._cdata, []).append(position)
    return tuple(tuple((n, *_geometry(args[n])) for n in group) for group in groups.values() if len(group) > 1)


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    """All that AOTAutograd bakes into a graph when it rebuilds a tensor from its storage."""
    base = tensor._base
    whole = None if base is None else (base.shape, base.stride(), base.storage_offset())
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes(), whole


def _guard_aliasing(gm: fx.GraphModule, inputs: Sequence[Any], compiled: Compiled, options: Options) -> Compiled:
    """Trace again if the arguments alias in a new way. Writes to them depend on that, and Dynamo guards too little."""
    traced = _aliasing(inputs)
    others: dict[Any, Compiled] = {}

    def run(*args: Any) -> Any:
        aliasing = _aliasing(args)
        if aliasing == traced:
            return compiled(*args)
        key = (aliasing, *((arg.shape, arg.stride()) if isinstance(arg, torch.Tensor) else arg for arg in args))
        if key not in others:
            try:
                others[key] = _trace(gm, args, options)[0]
            except Exception:  # Outside Dynamo, tracing fails on whatever depends on data.
                others[key] = _eager(gm, "a graph that writes to arguments which overlap", options)
        return others[key](*args)

    return run
