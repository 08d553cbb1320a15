"""Runs the node tests of the installed onnx package through `satura.onnx.Backend`.

    python suites/onnx_nodes.py --json onnx.json [--shard 0/4] [--only REGEX] [--reference]

Tests that the JSON file has from the same source code are skipped, so a run can be resumed, and shards can share a
file in turn.
"""

import argparse
import json
import re
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import source_code
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from satura.errors import UnsupportedError
from satura.frontends.onnx.blockers import BlockedError
from satura.frontends.onnx.lowering import lower
from satura.frontends.onnx.model import read
from satura.ir.graph.nodes import Graph
from satura.ir.graph.reference import evaluate
from satura.ir.graph.vanishing import substituted
from satura.ir.graph.verify import verify
from satura.ir.sizes import guarding
from satura.onnx.backend import Backend

METHOD = (
    "Each test is compiled for the CPU with `budget=0` and `strict` through `satura.onnx.Backend`, "
    "and compared by ONNX's own runner at the test's own tolerances. A refusal is an `UnsupportedError`. "
    "While compiling, an input's values are read only where no kernel can use them, as for an axis; "
    "the generated code computes every result. A test that expects particular random numbers cannot be passed, "
    "since ONNX names no generator: if its shapes and types are right, it counts as `random`."
)


def compiled(model, inputs):
    return Backend.prepare(model, budget=0, strict=True).run(inputs)


def interpreted(model, inputs):
    """The lowering alone, on the NumPy reference."""
    parsed = read(model)
    feeds = [tuple(x) if isinstance(x, list) else x for x in inputs]
    with guarding():
        lowered = lower(parsed, dict(zip(parsed.required, feeds, strict=True)), by_value=True)
    graph, sizes = lowered.graph, {}
    verify(graph)

    def values(nodes):
        return evaluate(Graph(graph.inputs, tuple(substituted(nodes, sizes, {}))), lowered.arrays)

    count = len(graph.outputs) - len(graph.decided)
    for (symbol, _), node in zip(graph.decided, graph.outputs[count:], strict=True):
        sizes[symbol.number] = int(*values([node]))
    return lowered.results_of(values(graph.outputs[:count]))


def cases():
    with warnings.catch_warnings(action="ignore"):  # Making the expected values overflows on purpose.
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def plain(value):
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def compare(expected, found, case):
    """ONNX's comparison of tensors, which by itself would let a short sequence pass."""
    if isinstance(expected, list):
        assert len(found) == len(expected), f"{len(found)} results, not {len(expected)}"
        for pair in zip(expected, found, strict=True):
            compare(*pair, case)
    elif expected is None or found is None:
        assert found is expected, "only one of the optionals is empty"
    else:
        Runner.assert_similar_outputs([expected], [found], case.rtol, case.atol)


def draws(case, inputs):
    """Whether the results depend on a random generator, which ONNX leaves open."""
    ops = {node.op_type for node in case.model.graph.node}
    return bool(ops & {"Bernoulli", "RandomUniformLike"} or ("Dropout" in ops and len(inputs) == 3 and all(inputs[1:])))


def judge(case, run):
    for inputs, expected in case.data_sets:
        try:
            found = run(case.model, plain(list(inputs)))
        except BlockedError as error:
            return {"outcome": "refused", "reason": next(iter(error.blockers.values()))[0].cause}
        except UnsupportedError as error:
            return {"outcome": "refused", "reason": str(error)}
        except Exception as error:
            return {"outcome": "crash", "reason": f"{type(error).__name__}: {error}"}
        try:
            compare(plain(list(expected)), found, case)
        except AssertionError as error:
            if draws(case, inputs) and [(x.shape, x.dtype) for x in plain(list(expected))] == [
                (x.shape, x.dtype) for x in found
            ]:
                return {"outcome": "random", "reason": "it expects the draws of NumPy's generator"}
            return {"outcome": "wrong", "reason": " ".join(str(error).split())[:400]}
    return {"outcome": "pass", "reason": ""}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, help="the file of results, which is read first if it exists")
    parser.add_argument("--shard", default="0/1", metavar="N/COUNT", help="run every COUNTth test, from the Nth")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the tests whose names match")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no test after this long")
    parser.add_argument("--reference", action="store_true", help="interpret the lowered graphs, and compile nothing")
    given = parser.parse_args()
    first, step = map(int, given.shard.split("/"))

    method = "Each test is lowered, and run by the NumPy reference." if given.reference else METHOD
    report = {"suite": "ONNX node tests", "version": onnx.__version__, "method": method, "results": {}}
    source = source_code.digest(__file__, source_code.EVERYTHING)
    if given.json and given.json.exists():
        earlier = json.loads(given.json.read_text(encoding="utf-8"))
        if earlier | {"results": {}} != report:
            sys.exit(f"{given.json} is from another suite, version or method")
        report["results"] = {name: x for name, x in earlier["results"].items() if x.get("source") == source}
    results, every, end = report["results"], cases(), time.monotonic() + given.seconds
    try:
        for case in every[first::step]:
            if case.name not in results and re.search(given.only, case.name) and time.monotonic() < end:
                result = judge(case, interpreted if given.reference else compiled)
                results[case.name] = result | {"source": source}
                if result["outcome"] in ("wrong", "crash"):
                    print(f"{case.name}: {result['outcome']}: {result['reason']}", flush=True)
    finally:
        if given.json:
            given.json.write_text(json.dumps(report, indent=1, sort_keys=True), encoding="utf-8")
    counts = Counter(result["outcome"] for result in results.values())
    print(f"{len(results)} of {len(every)} tests run:", ", ".join(f"{n} {name}" for name, n in counts.most_common()))
    return bool(counts["wrong"] or counts["crash"])


if __name__ == "__main__":
    sys.exit(main())
