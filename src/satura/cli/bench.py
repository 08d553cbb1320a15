"""`satura bench model.onnx --against onnxruntime`: both times for one call, and how far the answers are apart."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from satura.explain.summary import in_seconds
from satura.ir.dtypes import Array
from satura.profiling.comparison import errors, numbers_in
from satura.search.measured.timing import median_time, time_in_turns

_TURNS = 5  # Each takes this many, since a machine's speed drifts.


def against_onnxruntime(program: Any, inputs: Sequence[Array], seconds: float) -> tuple[dict[str, Any], str]:
    calls = partial(program, *inputs), program.original(inputs, {})
    ours, theirs = map(_numbers, calls)
    # Noise makes a model differ from itself, and then the difference from the other says little.
    draws = any(
        _differences(_numbers(call), first) != (0, 0) for call, first in zip(calls, (ours, theirs), strict=True)
    )
    own, other = time_in_turns([partial(median_time, call, seconds / 2 / _TURNS) for call in calls], _TURNS)
    relative, largest = _differences(ours, theirs)
    data = {"name": "onnxruntime", "satura_seconds": own, "seconds": other, "speedup": other / own}
    data |= {"relative_error": relative, "largest_difference": largest, "draws": draws}
    answers = (
        "differ in shape"
        if relative is None
        else f"differ by {relative:.2g} of their norm, and by at most {largest:.2g}"
    )
    lines = [
        f"Satura {in_seconds(own)}, ONNX Runtime {in_seconds(other)}: Satura runs at {other / own:.2f}x its speed",
        f"the answers {answers}" + "; the model draws random numbers, so each call's differ anyway" * draws,
    ]
    return data, "\n".join(lines)


def _numbers(call: Callable[[], Any]) -> list[Array]:
    return [x for x in numbers_in(call()) if not x.dtype.hasobject]


def _differences(found: Sequence[Array], wanted: Sequence[Array]) -> tuple[float | None, float | None]:
    if [x.shape for x in found] != [x.shape for x in wanted]:
        return None, None
    return errors(found, wanted) if found else (0, 0)
