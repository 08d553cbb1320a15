"""PyTorch's OpInfo entries, under `strict`, against eager PyTorch.

python suites/opinfo.py RESULTS.json [--compiled] [--dynamic] [--samples N] [--gradients] [--shard 0/4] [NAME ...]

An entry is skipped if RESULTS.json has its result from the same source code, so a run that was stopped goes on where
it was. An interpreted run depends only on the front ends and the IR.
"""

import argparse
import copy
import ctypes
import gc
import json
import math
import random
import sys
import time
import warnings
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import source_code
import torch
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
from torch._functorch.aot_autograd import aot_function
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from satura.compiler import pipeline
from satura.errors import UnsupportedError
from satura.ir.graph.reference import evaluate
from satura.ir.graph.specialise import specialised, symbols
from satura.ir.graph.verify import verify
from satura.options import Options
from satura.torch.runner import AtenRunner

OUTCOMES = ["pass", "refused", "crash", "wrong"]  # from best to worst
OPTIONS = {"budget": 0, "strict": True}
UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
TOLERANCES = {torch.float16: (2e-3, 1e-3), torch.bfloat16: (2e-2, 1e-2)}

INTERPRETED = (
    "is traced by AOTAutograd and lowered under `strict`, and the primitives are run by the NumPy reference "
    "interpreter. If that goes wrong, the sample is judged again with Dynamo in front, as a user has it."
)
COMPILED = "goes through `torch.compile(fullgraph=True)` under `strict` at `budget=0`, and runs as native code."
COMPARED = (
    "Dtypes, shapes, values, the inputs afterwards and which tensors share storage must be as in eager PyTorch. The "
    "tolerance is 1e-4 relative and 1e-5 absolute, plus four times eager's own largest error against float64. Both "
    "sides start from one seed, and dropout's masks come from PyTorch's generator."
)


class UntraceableError(Exception):
    pass


def interpreting(graph, options, examples=None):
    """Stands in for `pipeline.compile_graph`."""
    verify(graph)

    def run_into(frozen, addresses, outputs, sizes):
        sized, given = specialised(graph, sizes), iter(addresses)
        arrays = [frozen[x.position] if x.frozen else _at(next(given), x) for x in sized.inputs]
        results = [np.array(result) for result in evaluate(sized, arrays)]
        for output, position in sized.updates:
            arrays[position][...] = results[output]
        for address, node, result in zip(outputs, sized.outputs, results, strict=False):
            _at(address, node)[...] = result

    def bind(frozen):
        return SimpleNamespace(run_into=partial(run_into, frozen))

    return SimpleNamespace(plan=SimpleNamespace(symbols=symbols(graph)), bind=bind)


def _at(address, node):
    nbytes = node.size * node.dtype.itemsize
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), node.dtype.numpy).reshape(node.shape)


def interpreted(fn, dynamic):
    def run(*tensors):
        reached = []

        def compiler(module, _):
            reached.append(module)
            return AtenRunner(module, Options(**OPTIONS))

        try:
            return aot_function(fn, compiler, dynamic=dynamic)(*tensors)
        except Exception as error:
            if reached:
                raise
            raise UntraceableError(type(error).__name__) from error

    return run


def compiled(fn, dynamic):
    def run(*tensors):
        torch.compiler.reset()
        try:
            return torch.compile(fn, backend="satura", fullgraph=True, dynamic=dynamic, options=OPTIONS)(*tensors)
        except BackendCompilerFailed:
            raise
        except TorchDynamoException as error:
            raise UntraceableError(str(error).strip().partition("\n")[0]) from error

    return run


@dataclass(frozen=True)
class Case:
    entry: Any
    sample: Any
    gradients: bool

    def observe(self, wrap=lambda fn: fn, widen=False):
        """The results, their gradients, and then the inputs as the call left them."""
        leaves, structure = tree_flatten(((self.sample.input, *self.sample.args), self.sample.kwargs))
        places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        tensors = [leaves[n].detach() for n in places]
        # A deep copy keeps strides, offsets and shared storage.
        tensors = copy.deepcopy(tensors) if all(x.layout is torch.strided for x in tensors) else tensors
        tensors = [x.double() if widen and x.dtype is torch.float32 else x for x in tensors]
        sources = [x.requires_grad_() for x, n in zip(tensors, places, strict=True) if leaves[n].requires_grad]
        op, template = self.entry.op, [None if n in places else leaf for n, leaf in enumerate(leaves)]
        template = [torch.float64 if widen and leaf is torch.float32 else leaf for leaf in template]

        def fn(*given):
            filled = list(template)
            for n, tensor in zip(places, given, strict=True):
                filled[n] = tensor
            args, kwargs = tree_unflatten(filled, structure)
            return op(*args, **kwargs)

        torch.default_generator.manual_seed(0)
        results = tree_leaves(wrap(fn)(*tensors))
        if ends := [x for x in results if self.gradients and isinstance(x, torch.Tensor) and x.requires_grad]:
            weights = [torch.arange(x.numel()).cos().reshape(x.shape).to(x.dtype) for x in ends]
            results += [x.clone() for x in torch.autograd.grad(ends, sources, weights, materialize_grads=True)]
        return [*results, *tensors]


def with_extremes(tensor):
    """A fifth of the floats become NaN, infinite, zero or huge."""
    if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point() or tensor.layout is not torch.strided:
        return tensor
    odd = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, 200.0, -200.0], dtype=tensor.dtype)
    mixed = odd[torch.randint(len(odd), tensor.shape)].where(torch.rand(tensor.shape) < 0.2, tensor.detach())
    return mixed.requires_grad_(tensor.requires_grad)


INPUTS = {
    "given": lambda sample: sample,
    "strided": lambda sample: sample.noncontiguous(),
    "extreme": lambda sample: sample.transform(with_extremes),
}


def sharing(values):
    tensors = [x for x in values if isinstance(x, torch.Tensor) and x.layout is torch.strided and x.numel()]
    storages = [x.untyped_storage()._cdata for x in tensors]
    return [storages.index(storage) for storage in storages]


def compare(case, got, want):
    assert len(got) == len(want), "the number of results differs"
    for n, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs, f"{ours} is not {theirs}"
        elif case.entry.name in UNINITIALISED and n == 0:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), "the shape or dtype differs"
        else:
            rtol, atol = TOLERANCES.get(theirs.dtype, (1e-4, 1e-5) if theirs.is_floating_point() else (0, 0))
            try:
                torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)
            except AssertionError:
                if theirs.dtype is not torch.float32 or not theirs.numel():
                    raise
                rounding = (theirs - case.observe(widen=True)[n]).nan_to_num(0, 0, 0).abs().max().item()
                torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol + 4 * rounding, equal_nan=True)
    assert sharing(got) == sharing(want), "storage is shared otherwise than in eager"


def judge(case, wrap):
    try:
        want = case.observe()
    except Exception as error:
        return "refused", f"eager PyTorch cannot run it here: {brief(error)}"
    try:
        got = case.observe(wrap)
    except UnsupportedError as error:
        return "refused", str(error).removeprefix("Satura cannot compile ").partition("; without strict")[0]
    except UntraceableError as error:
        return "refused", f"PyTorch cannot trace it: {error}"
    except Exception as error:
        return "crash", brief(error)
    try:
        compare(case, got, want)
    except Exception as error:
        return "wrong", brief(error)
    return "pass", ""


def brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"


def unseeded(op, *args, **kwargs):
    """Some entries seed the generator inside the op, which cannot be traced."""
    return op(*args, **kwargs)


def save(path, report):
    """A run that is stopped leaves a whole file."""
    partial_file = path.with_suffix(".partial")
    partial_file.write_text(json.dumps(report, indent=1))
    partial_file.replace(path)


def run_entry(entry, args):
    """The worst outcome of its samples."""
    samples = list(enumerate(entry.sample_inputs("cpu", getattr(torch, args.dtype), args.gradients)))
    if args.samples:
        samples = random.Random(f"{entry.full_name}{args.seed}").sample(samples, min(args.samples, len(samples)))
    found = []
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(common_methods_invocations, "wrapper_set_seed", unseeded))
        if not args.compiled:
            stack.enter_context(mock.patch.object(pipeline, "compile_graph", interpreting))
        for n, sample in samples:
            case = Case(entry, INPUTS[args.inputs](sample), args.gradients)
            verdict = judge(case, partial(compiled if args.compiled else interpreted, dynamic=args.dynamic))
            if not args.compiled and verdict[0] in ("crash", "wrong"):  # Without Dynamo it is four times as fast.
                verdict = judge(case, partial(compiled, dynamic=args.dynamic))
            found.append((*verdict, n))
    outcome, reason, n = max(found, key=lambda result: OUTCOMES.index(result[0]), default=("pass", "", 0))
    reason = f"sample {n}: {reason}" if outcome in ("crash", "wrong") else reason
    return {"outcome": outcome, "reason": reason, "samples": len(samples)}


def parse(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="*", help="run these entries, whether or not they have a result")
    parser.add_argument("--compiled", action="store_true", help="run native code, not the reference interpreter")
    parser.add_argument("--samples", type=int, metavar="N", help="draw this many of each entry's samples")
    parser.add_argument("--seed", type=int, default=0, help="for that draw")
    parser.add_argument("--gradients", action="store_true", help="run the backward graph too")
    parser.add_argument("--dynamic", action="store_true", help="trace with symbolic sizes")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--inputs", choices=INPUTS, default="given")
    parser.add_argument("--shard", default="0/1", help="which of how many parts to run")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no entry after this long")
    parser.add_argument("--again", nargs="+", choices=OUTCOMES, default=[], help="forget results of these kinds")
    return parser.parse_intermixed_args(argv)


def entries(args):
    def has_dtype(entry):
        if not args.gradients:
            return getattr(torch, args.dtype) in entry.supported_dtypes("cpu")
        return entry.supports_autograd and getattr(torch, args.dtype) in entry.supported_backward_dtypes("cpu")

    return {entry.full_name: entry for entry in common_methods_invocations.op_db if has_dtype(entry)}


def heading(args):
    kinds = [args.dtype, *["with gradients"] * args.gradients, *[f"{args.inputs} inputs"] * (args.inputs != "given")]
    kinds += ["symbolic sizes"] * args.dynamic + ["compiled" if args.compiled else "interpreted"]
    drawn = "One sample" if args.samples == 1 else f"Each of up to {args.samples} samples"
    which = f"{drawn} of an entry, drawn at random," if args.samples else "Every sample"
    method = f"{which} {COMPILED if args.compiled else INTERPRETED}\n\n{COMPARED}"
    return {"suite": f"PyTorch OpInfo, {', '.join(kinds)}", "version": torch.__version__, "method": method}


def digest(args):
    """Of the source code that decides a result."""
    lowering = ["torch/*.py", "ir/**/*.py", "composite/*.py", "frontends/torch/*.py"]
    return source_code.digest(__file__, source_code.EVERYTHING if args.compiled else lowering)


def main():
    args = parse()
    known, (shard, shards) = entries(args), map(int, args.shard.split("/"))
    if unknown := set(args.names) - known.keys():
        return f"there is no entry {min(unknown)}"
    earlier = json.loads(args.results.read_text()) if args.results.exists() else {}
    results = earlier.get("results", {}) if heading(args).items() <= earlier.items() else {}
    results, source = {name: x for name, x in results.items() if x["outcome"] not in args.again}, digest(args)
    stale = [name for name in list(known)[shard::shards] if results.get(name, {}).get("source") != source]

    def record(name, result):
        results[name] = result | {"source": source}
        save(args.results, heading(args) | {"results": results})

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gc.freeze()
    end = time.monotonic() + args.seconds
    for name in args.names or stale:
        if time.monotonic() > end:
            break
        record(name, {"outcome": "crash", "reason": "the process died"})
        try:
            record(name, run_entry(known[name], args))
        except KeyboardInterrupt:
            source = None  # The entry is not to blame, and is run again.
            record(name, results[name])
            raise
        if results[name]["outcome"] != "pass":
            print(f"{name}: {results[name]['outcome']}: {results[name]['reason']}", flush=True)
    counts = Counter(result["outcome"] for result in results.values())
    print(f"{len(results)} of {len(known)} entries:", ", ".join(f"{counts[kind]} {kind}" for kind in OUTCOMES))
    return int(counts["wrong"] + counts["crash"] > 0)


if __name__ == "__main__":
    sys.exit(main())
