"""Times each of PyTorch's OpInfo entries at about a million elements, beside eager, to find the slow ones.

python suites/speeds.py RESULTS.json [--page docs/coverage.md] [--one-core] [--again] [--under 0.5] [NAME ...]

An entry is skipped if RESULTS.json has its time from the same source code, so a run that was stopped goes on where it
was. With --again all are timed anew, which is quick while Satura's cache has their code.
"""

import argparse
import gc
import json
import math
import os
import statistics
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import coverage_page
import opinfo
import source_code
import torch
from enlarge import enlarged
from torch.testing._internal import common_methods_invocations

from satura.search.measured.timing import time_in_turns
from satura.targets.host import host

TURNS, TURN_SECONDS = 3, 0.01
METHOD = (
    "One sample of each OpInfo entry is enlarged until its largest tensor has about a million elements, and compiled "
    "under `strict` at `budget=0`. Its answer is checked as above. Then it is timed in turns with eager PyTorch, which "
    "is called through Dynamo too. `make speeds` does that and writes this section."
)


def seconds(call, clock):
    times = []
    while sum(times) < TURN_SECONDS:
        start = clock()
        call()
        times.append(clock() - start)
    return statistics.median(times)


def run_entry(entry, dtype, clock):
    torch.manual_seed(0)
    sample = enlarged(entry, dtype)
    if sample is None:
        return {"outcome": "small", "reason": "no sample could be enlarged"}
    calls = []

    def compiled(fn):
        def run(*tensors):
            results = opinfo.compiled(fn, dynamic=False)(*tensors)
            # The first finds the code that has just been compiled.
            ours = torch.compile(fn, backend="satura", fullgraph=True, dynamic=False, options=opinfo.OPTIONS)
            eager = torch.compile(fn, backend="eager", fullgraph=True, dynamic=False)
            calls.extend(partial(side, *tensors) for side in (ours, eager))
            return results

        return run

    start = clock()
    outcome, reason = opinfo.judge(opinfo.Case(entry, sample, gradients=False), compiled)
    result = {"outcome": outcome, "reason": reason, "sample": describe(sample), "wait": round(clock() - start, 2)}
    if outcome == "pass":
        for call in calls:
            call()
        result["satura"], result["eager"] = time_in_turns([partial(seconds, call, clock) for call in calls], TURNS)
    return result


def describe(sample):
    def text(x):
        if isinstance(x, list | tuple):
            return f"({', '.join(map(text, x))})"
        return f"[{', '.join(map(str, x.shape))}]" if isinstance(x, torch.Tensor) else repr(x)

    return ", ".join([*map(text, (sample.input, *sample.args)), *(f"{k}={text(x)}" for k, x in sample.kwargs.items())])


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="*", help="time these entries, whether or not they have a result")
    parser.add_argument("--page", type=Path, help="write the section on speed of this page")
    parser.add_argument("--one-core", action="store_true", help="for a busy machine: count the CPU seconds of one core")
    parser.add_argument("--again", action="store_true", help="forget all results")
    parser.add_argument("--under", type=float, help="time only the entries whose speed-up was below this")
    parser.add_argument("--dtype", default="float32")
    parser.set_defaults(gradients=False)
    return parser.parse_intermixed_args()


def main():
    args = parse()
    known = opinfo.entries(args)
    if unknown := set(args.names) - known.keys():
        return f"there is no entry {min(unknown)}"
    if args.one_core:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        torch.set_num_threads(1)
    clock = time.thread_time if args.one_core else time.perf_counter
    machine = f"{'the CPU seconds of one core' if args.one_core else f'{host().cores} cores'} of an {host().name}"
    heading = {"dtype": args.dtype, "version": torch.__version__, "machine": machine, "method": METHOD}
    earlier = json.loads(args.results.read_text()) if args.results.exists() and not args.again else {}
    results = earlier["results"] if heading.items() <= earlier.items() else {}
    source = source_code.digest(__file__, source_code.EVERYTHING)
    stale = [name for name in known if results.get(name, {}).get("source") != source]
    if args.under:
        stale = [name for name, speedup in coverage_page.speedups(results).items() if speedup < args.under]

    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    gc.freeze()
    for name in args.names or stale:
        results[name] = {"outcome": "crash", "reason": "the process died", "source": source}
        opinfo.save(args.results, heading | {"results": results})
        with mock.patch.object(common_methods_invocations, "wrapper_set_seed", opinfo.unseeded):
            results[name] = result = run_entry(known[name], getattr(torch, args.dtype), clock) | {"source": source}
        opinfo.save(args.results, heading | {"results": results})
        speedup = result.get("eager", math.nan) / result.get("satura", 1)
        print(
            f"{name:48}{speedup:7.2f}x  {result['outcome']}  {result['reason'] or result['sample']}"[:200], flush=True
        )
    if args.page:
        coverage_page.write_speeds(args.page, heading | {"results": results})
    return int(any(result["outcome"] in ("wrong", "crash") for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
