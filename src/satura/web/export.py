"""Writes a saved WebGPU plan as an ES module, with its WGSL, weights and a page. `satura compile --web` calls it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from satura.codegen.gpu.prelude import prelude
from satura.codegen.gpu.wgsl import GRID_WIDTH, MOST_SYMBOLS
from satura.codegen.writer import c_size
from satura.compiler.saved import Interface
from satura.errors import OptionError, UnsupportedError
from satura.ir.dtypes import Array
from satura.ir.graph.specialise import solving_dims
from satura.ir.sizes import Symbolic
from satura.plan.memory import padded
from satura.plan.plan import Call, Place, Plan, launch_of
from satura.runtime import plan_files
from satura.runtime.binding import host_memory
from satura.runtime.files import replacing

TARGET = "webgpu:baseline"  # Its kernels keep to the limits that every adapter has.
_MARK = "// Written by Satura."


def check(folder: Path, target: str) -> None:
    """An earlier export may be replaced. Anything else in the folder could be lost, so it is refused."""
    if target != TARGET:
        raise OptionError(f"a browser runs plans for WebGPU within every adapter's limits: {TARGET!r}, not {target!r}")
    module = folder / "model.js"
    is_ours = module.is_file() and module.read_bytes().startswith(_MARK.encode())
    if folder.exists() and not is_ours and (not folder.is_dir() or any(folder.iterdir())):
        raise OptionError(f"{folder} is neither an empty folder nor an earlier export, so it is left as it is")


def export(saved: Path, folder: Path, title: str, output_names: Sequence[str] = ()) -> None:
    (executable, *_), described = plan_files.load(saved)
    plan, interface, memory = executable.plan, msgspec.convert(described, Interface), host_memory(executable)
    check(folder, plan.target)
    if replace(interface, others=()).is_extended:  # A decoder's plan for an empty cache is left out.
        lacking = "sizes that data decides, inputs that are read while compiling, random numbers, and rarer types"
        raise UnsupportedError(f"the model has what a module for a browser cannot run: one of {lacking}")
    weights, places = _packed({place: memory[place] for call in plan.calls for place in call.args if place in memory})
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("satura.web"),
        autoescape=jinja2.select_autoescape(),
        undefined=jinja2.StrictUndefined,
    )
    module = templates.get_template("model.js").render(
        mark=_MARK,
        model=_script(_description(plan, interface, output_names, places)),
        symbols=", ".join(f"s{number}" for number in range(1 + max((x.number for x in plan.symbols), default=-1))),
        sized=_script(_sized(plan, interface)),
    )
    files = {"model.js": module, "index.html": templates.get_template("index.html").render(title=title)}
    files |= {"prelude.wgsl": prelude("wgsl")} | {f"kernels{at}.wgsl": x.source for at, x in enumerate(plan.libraries)}
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in {**{name: text.encode() for name, text in files.items()}, "weights.bin": weights}.items():
        with replacing(folder / name) as draft:
            draft.write_bytes(data)


def _packed(memory: Mapping[Place, Array]) -> tuple[bytes, dict[str, tuple[int, int]]]:
    """All weights end to end, and the offset and the length of each."""
    data, places = bytearray(), {}
    for place, array in memory.items():
        places[_name(place)] = len(data), padded(array.nbytes)
        data += array.tobytes().ljust(padded(array.nbytes), b"\0")
    return bytes(data), places


def _name(place: Place) -> str:
    return f"{place.kind} {place.at}"


def _description(
    plan: Plan, interface: Interface, output_names: Sequence[str], weights: Mapping[str, tuple[int, int]]
) -> dict[str, Any]:
    """What is the same at all sizes."""
    names, symbol_names = interface.names.inputs, dict(enumerate(interface.names.symbols))
    dims = solving_dims([x.shape for x in interface.arguments])
    return {
        "inputs": [
            {"name": names[at] if names else f"input{at}", "dtype": x.dtype.name, "order": x.order}
            | {"place": x.position is not None and _name(Place("input", x.position))}
            for at, x in enumerate(interface.arguments)
        ],
        "outputs": [
            {"name": output_names[at] if len(output_names) == len(interface.results) else f"output{at}"}
            | {"dtype": plan.outputs[x.output][1].name, "place": _name(Place("output", x.output))}
            for at, x in enumerate(interface.results)
        ],
        "symbols": [
            {"number": x.number, "name": symbol_names.get(x.number) or str(x), "typical": x.hint}
            | {"least": x.lo, "most": x.hi, "dim": dims[x.number]}
            for x in plan.symbols
        ],
        "weights": weights,
        "libraries": len(plan.libraries),
        "arena": plan.arena,
        "limits": {"gridWidth": GRID_WIDTH, "symbols": MOST_SYMBOLS},
    }


def _sized(plan: Plan, interface: Interface) -> dict[str, Any]:
    """What depends on the symbols."""
    return {
        "guards": plan.guards,
        "shapes": [x.shape for x in interface.arguments],
        "results": [{"shape": x.shape, "strides": x.strides, "offset": x.offset} for x in interface.results],
        "calls": list(map(_call, plan.calls)),
        "loops": [
            {"first": x.first, "end": x.end, "count": x.count, "condition": x.condition and _name(x.condition)}
            for x in plan.loops
        ],
    }


def _call(call: Call) -> dict[str, Any]:
    launch = launch_of(call)
    args = zip(map(_name, call.args), launch.sizes, launch.written, strict=True)
    found = {"library": call.library, "name": call.name, "once": call.once, "groups": call.tasks, "args": list(args)}
    return found | {"bundle": launch.bundle, "symbols": launch.symbols}


def _script(value: Any, indent: str = "") -> str:
    """Like JSON, with symbolic sizes as expressions. Each item of the outer two levels has a line."""
    if isinstance(value, Symbolic):
        return c_size(value)
    if not isinstance(value, Mapping | list | tuple):
        return json.dumps(value)
    inner = indent + "  "
    if isinstance(value, Mapping):
        ends, items = "{}", [f"{json.dumps(key)}: {_script(x, inner)}" for key, x in value.items()]
    else:
        ends, items = "[]", [_script(x, inner) for x in value]
    body = "".join(f"\n{inner}{x}," for x in items) + f"\n{indent}" if items and len(indent) < 4 else ", ".join(items)
    return f"{ends[0]}{body}{ends[1]}"
