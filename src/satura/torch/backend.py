"""The `torch.compile` back end: from Dynamo's graph, through AOTAutograd, to a Program."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, NoReturn

import torch
from torch import fx
from torch._dynamo import config, symbolic_convert
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch._aot_autograd.schemas import MutationType, OutputType, ViewAndMutationMeta
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import dropout, scaled_dot_product_attention

from satura.errors import OptionError
from satura.options import Options
from satura.torch import training as torch_training
from satura.torch.fallback import refuse
from satura.torch.program import Program

Compiled = Callable[..., Any]

# With these a back end tells Dynamo to trace again, or to break the graph.
_FOR_DYNAMO = (
    TorchDynamoException,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedFakeTensorException,
    fake_tensor.UnsupportedOperatorException,
)

# Tracing would take attention apart, with guards between its steps. As an op of ours it stays whole.
torch.library.define(
    "satura::attention",
    "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False,"
    " *, float? scale=None, bool enable_gqa=False) -> Tensor",
)
torch.library.impl("satura::attention", "default", scaled_dot_product_attention)
torch.library.register_fake("satura::attention", scaled_dot_product_attention)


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
        parsed = Options.parse(options or {})
    except OptionError as error:
        return _raising(error)
    _omit_profiler_range()
    if not any(isinstance(x, list | tuple | dict) for x in example_inputs):
        return _compile(gm, example_inputs, parsed)

    # Compiled autograd passes its tensors in a list. PyTorch's wrapper flattens that, and calls with one list.
    def compile_flat(flat: Any, inputs: Sequence[Any]) -> Compiled:
        compiled = _compile(flat, inputs, parsed)
        return lambda args: compiled(*args)

    return flatten_graph_inputs(_with_stand_ins(gm), example_inputs, compile_flat)


def _compile(gm: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Compiled:
    try:
        compiled, mutates = _trace(gm, inputs, options)
    except GuardOnDataDependentSymNode as error:
        op = re.search(r"While executing .*?target=([\w.]+)", str(error))
        return _eager(gm, f"a graph with {op[1] if op else 'an op'} (sizes that depend on data)", options)
    except _FOR_DYNAMO:
        raise
    except Exception as fault:
        return _eager(gm, "a graph", options, fault)
    if mutates:
        compiled = _by_sharing(gm, inputs, compiled, options)
    dual = _eager(gm, "a graph whose arguments carry forward-mode tangents", options)

    # Dynamo neither sees a tangent nor guards against one, and compiled code would drop it.
    def run(*args: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, args)):
            return dual(*args)
        return compiled(*args)

    return run


def _has_tangent(arg: Any) -> bool:
    return isinstance(arg, torch.Tensor) and forward_ad.unpack_dual(arg).tangent is not None  # type: ignore[no-untyped-call]


def _omit_profiler_range() -> None:
    """Dynamo would open and close one in every call, profiled or not. This holds for the frame that it is compiling."""
    if frame := getattr(symbolic_convert.tls, "current_tx", None):
        patches = ExitStack()
        patches.enter_context(config.patch(record_runtime_overhead=False))
        frame.output.add_cleanup_hook(patches.close)


def _raising(error: Exception) -> Compiled:
    def run(*_: Any) -> NoReturn:
        raise error

    return run


def _eager(gm: fx.GraphModule, what: str, options: Options, fault: Exception | None = None) -> Compiled:
    told = False

    def run(*args: Any) -> Any:
        nonlocal told
        if not told:
            refuse(what, options, fault=fault)
            told = True
        return gm(*args)

    return run


def _is_plain(x: torch.Tensor) -> bool:
    """Whether only its values matter. Our op has no rule for a derivative, for a batch or for a subclass.

    Under a transform, `requires_grad` speaks only for the innermost level, and says nothing of tangents.
    """
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    return not (torch.is_grad_enabled() and x.requires_grad) and not hasattr(x, "__tensor_flatten__")


def _attention(*args: Any, **kwargs: Any) -> Any:
    tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)]
    drops = args[4] if len(args) > 4 else kwargs.get("dropout_p", 0)
    device = tensors[0].device.type
    if device not in ("cpu", "cuda") or any(t.is_nested for t in tensors):
        return scaled_dot_product_attention(*args, **kwargs)
    if all(map(_is_plain, tensors)) and not (drops or torch.is_autocast_enabled(device)):
        return torch.ops.satura.attention(*args, **kwargs)
    # CUDA's fused kernels pass private state from the forward op to the backward one.
    with sdpa_kernel(SDPBackend.MATH) if device == "cuda" else nullcontext():
        return scaled_dot_product_attention(*args, **kwargs)


def _dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    """Where nothing is dropped, eager gives back its argument, but tracing would give a copy."""
    return dropout(input, p, training, inplace) if training and p else input


# By function, or by the name of a method. Tracing does not know that the unsafe splits give views.
_STAND_INS: dict[Any, Compiled] = {
    scaled_dot_product_attention: _attention,
    dropout: _dropout,
    torch.unsafe_split: torch.ops.aten.split,
    torch.unsafe_chunk: torch.chunk,
    "unsafe_split": torch.ops.aten.split,
    "unsafe_chunk": torch.chunk,
}


def _with_stand_ins(gm: fx.GraphModule) -> fx.GraphModule:
    stand_ins = dict(_STAND_INS)
    # A graph opens a dual level without telling `forward_ad`, so `_is_plain` would not know of its tangents.
    if any(getattr(node.target, "__name__", "") == "_enter_dual_level" for node in gm.graph.nodes):
        del stand_ins[scaled_dot_product_attention]
    for node in list(gm.graph.nodes):
        if node.op in ("call_function", "call_method") and (stand_in := stand_ins.get(node.target)):
            with gm.graph.inserting_after(node):
                call = gm.graph.call_function(stand_in, node.args, node.kwargs)
            node.replace_all_uses_with(call, propagate_meta=True)
            gm.graph.erase_node(node)
    gm.recompile()
    return gm


def _trace(gm: fx.GraphModule, inputs: Sequence[Any], options: Options) -> tuple[Compiled, bool]:
    """The compiled function, and whether it writes to its arguments."""
    direct: Program | None = None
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
        return torch_training.forward(module, options)

    def for_inference(module: fx.GraphModule, examples: Sequence[Any]) -> Compiled:
        nonlocal direct
        meta, weights = metadata(), []
        if meta and options.freeze:
            mutated = _mutated(meta)
            weights = [n for n in meta.static_input_indices if n not in mutated and n < len(examples)]
        program = Program(module, options, weights)
        if meta and len(examples) == len(inputs) and _needs_no_wrappers(meta, inputs):
            direct = program
        return torch_training.boxed(lambda args: program(*args))

    compilers: dict[str, Any] = {
        "fw_compiler": for_forward,
        "bw_compiler": lambda module, _: torch_training.backward(module, options),
        "inference_compiler": for_inference,
    }
    trains = torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs)
    wrapped = aot_module_simplified(
        _with_stand_ins(gm) if isinstance(gm, fx.GraphModule) else gm,
        inputs,
        partition_fn=torch_training.split,
        keep_inference_input_mutations=not trains,  # They end the graph as copies, which become the core's updates.
        **compilers,
    )
    return direct.__call__ if direct else wrapped, mutates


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


def _sharing(args: Sequence[Any]) -> tuple[Any, ...]:
    """Which arguments lie in one storage, and where."""
    groups: dict[int, list[int]] = {}
    for position, arg in enumerate(args):
        if isinstance(arg, torch.Tensor) and arg.layout is torch.strided:
            groups.setdefault(arg.untyped_storage()._cdata, []).append(position)
    return tuple(tuple((n, *_place(args[n])) for n in group) for group in groups.values() if len(group) > 1)


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    """All that AOTAutograd bakes into a graph when it rebuilds a tensor from its storage."""
    base = tensor._base
    whole = None if base is None else (base.shape, base.stride(), base.storage_offset())
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes(), whole


def _by_sharing(gm: fx.GraphModule, inputs: Sequence[Any], compiled: Compiled, options: Options) -> Compiled:
    """A graph that writes to an argument holds only for the overlaps it was traced with, and Dynamo checks too few."""
    traced = _sharing(inputs)
    others: dict[Any, Compiled] = {}

    def run(*args: Any) -> Any:
        sharing = _sharing(args)
        if sharing == traced:
            return compiled(*args)
        key = (sharing, *((arg.shape, arg.stride()) if isinstance(arg, torch.Tensor) else arg for arg in args))
        if key not in others:
            try:
                others[key] = _trace(gm, args, options)[0]
            except Exception:  # Outside Dynamo, tracing fails on whatever depends on data.
                others[key] = _eager(gm, "a graph that writes to arguments which overlap", options)
        return others[key](*args)

    return run
