"""A function `do_NAME` for each command, which `arguments.main` calls. It returns data for --json, and text."""

import math
import statistics
import time
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

import satura
from satura.cli.bench import against_onnxruntime
from satura.compiler.saved import LoadedProgram, load
from satura.errors import DTypeError, FileFormatError, OptionError, UnsupportedError
from satura.explain.html import render
from satura.explain.summary import Summary, in_bytes, in_seconds
from satura.ir.dtypes import Array, DType
from satura.ir.sizes import hint
from satura.llm import model_cache
from satura.runtime.files import process_folder
from satura.runtime.gpu.devices import is_described, is_emulated, survey
from satura.search.cache import store
from satura.search.measured.timing import time_calls
from satura.targets.device import Device
from satura.targets.host import host
from satura.web import export as web

Answer = tuple[Any, str]


def do_demo(given: Namespace) -> Answer:
    from satura.cli.demo import run_demo  # Imported late, since the other commands need no compiler.

    run_demo(given.budget)
    return None, ""


def do_compile(given: Namespace) -> Answer:
    given.model.open("rb").close()  # The system's own error names a missing file best.
    output = _checked_output(given.output or given.model.with_suffix(".satura"), given.model, *given.inputs)
    extra = "onnx" if given.model.suffix.lower() == ".onnx" else "torch"
    if not find_spec(extra):
        needed = "an ONNX model needs onnx" if extra == "onnx" else "an exported program needs PyTorch"
        raise UnsupportedError(f"compiling {needed}: install Satura with its extra `{extra}`")
    program = given.model if extra == "onnx" else _exported(given.model)
    start = time.perf_counter()
    options = {name: getattr(given, name) for name in ("budget", "tolerance", "cluster")}
    options["device"] = given.device or (web.TARGET if given.web else "cpu")
    if given.web:
        web.check(given.web, options["device"])
    compiled = satura.compile(program, *map(_read_array, given.inputs), strict=True, **options)
    saved = process_folder() / "web.satura" if given.web and not given.output else output
    compiled.save(saved)
    if given.web:
        web.export(saved, given.web, given.model.stem, getattr(compiled, "output_names", ()))
        seconds = time.perf_counter() - start
        data = {"plan": given.output and str(output), "web": str(given.web), "seconds": seconds}
        return data, f"wrote {given.web} in {seconds:.1f} s; serve that folder, and open its index.html"
    seconds = time.perf_counter() - start
    return {"plan": str(output), "seconds": seconds}, f"wrote {output} in {seconds:.1f} s"


def _exported(path: Path) -> Any:
    import torch

    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:  # PyTorch raises many kinds for a file that is not its own.
        raise FileFormatError(f"{path} is not a program that torch.export.save wrote: {error}") from error


def do_run(given: Namespace) -> Answer:
    output = given.output and _checked_output(given.output, given.plan, *given.inputs)
    program = load(given.plan)
    results = dict(_flattened(program(*_read_inputs(program, given.inputs)), "output"))
    if output:
        # NumPy's format has no bfloat16, and float32 holds it exactly.
        widened: dict[str, Any] = {k: x.astype(np.float32) if x.dtype.kind == "V" else x for k, x in results.items()}
        if (bare := output.suffix.lower() == ".npy") and len(results) != 1:
            raise OptionError(f"{output} can hold one array, and the plan gives {len(results)}: name a .npz file")
        with output.open("wb") as file:
            if bare:
                np.save(file, *widened.values())
            else:
                np.savez(file, **widened)
    data = {name: {"shape": x.shape, "dtype": x.dtype.name} for name, x in results.items()}
    lines = [f"{name}: {x.dtype.name}{list(x.shape)}" + ("" if output else f"\n{x}") for name, x in results.items()]
    return data, "\n".join(lines)


def do_bench(given: Namespace) -> Answer:
    if not 0 <= given.seconds < float("inf"):
        raise OptionError(f"--seconds must be a finite number, 0 or more, not {given.seconds}")
    page = given.html and (given.html if given.html.name else given.plan.with_suffix(".profile.html"))
    page = page and _checked_output(page, given.plan, *given.inputs)
    program, inputs, summary = _benched(given)
    shapes = [list(x.shape) for x in inputs]
    on = f"on {', '.join(map(str, shapes)) or 'no inputs'}"
    data: dict[str, Any] = {"shapes": shapes, "emulated": bool(summary and is_emulated(summary.device.target))}
    if given.against:
        data["against"], text = against_onnxruntime(program, inputs, given.seconds)
        text = f"{on}\n{text}"
    else:
        program(*inputs)
        times = time_calls(partial(program, *inputs), given.seconds, 3)
        seconds = {"median": statistics.median(times), "least": min(times)}
        seconds |= {"predicted": summary.predicted} if summary else {}
        data |= {"calls": len(times)} | {f"{name}_seconds": x for name, x in seconds.items()}
        text = ", ".join(f"{name} {in_seconds(value)}" for name, value in seconds.items())
        text = f"{len(times):,} calls{' in the emulator' * data['emulated']} {on}: {text}"
    if given.profile or page:
        profile = satura.profile(program, *inputs, seconds=given.seconds)
        data["profile"], text = profile.to_dict(), f"{text}\n\n{profile}"
        if page:
            profile.save_html(page, given.plan.name)
            data["page"], text = str(page), f"{text}\n\nwrote {page}"
    return data, text


def _benched(given: Namespace) -> tuple[Any, list[Array], Summary | None]:
    """The program, its inputs, and its summary if it is from a plan file."""
    numbers = np.random.default_rng(0)
    if given.plan.suffix.lower() != ".onnx":
        if given.against:
            raise OptionError(f"--against takes the .onnx file, which ONNX Runtime can run too, and not {given.plan}")
        program = load(given.plan)
        inputs = _read_inputs(program, given.inputs) or [
            np.asarray(numbers.standard_normal(tuple(map(hint, x.shape))) * x.dtype.is_float).astype(x.numpy)
            for x in program.interface.arguments
        ]
        return program, inputs, program.interface.summary
    given.plan.open("rb").close()
    for package in (name for name in ("onnx", given.against) if name and not find_spec(name)):
        raise UnsupportedError(f"the package {package} is not installed")
    inputs = list(map(_read_array, given.inputs))
    model: Any = satura.compile(given.plan, *inputs, budget=given.budget)
    # Ones suit a mask, a token and a scale alike. A flag is false, as in a decoder's first step.
    inputs = inputs or [
        numbers.standard_normal(shape).astype(dtype)
        if "float" in dtype.name and len(shape) > 1
        else np.full(shape, dtype.kind != "b" or math.prod(shape) > 1, dtype)
        for shape, dtype in model.typical_inputs()
    ]
    return model, inputs, None


def do_explain(given: Namespace) -> Answer:
    summary = (program := load(given.plan)).interface.summary
    if given.html is None:
        return msgspec.to_builtins(summary), program.explain()
    page = _checked_output(given.html if given.html.name else given.plan.with_suffix(".html"), given.plan)
    page.write_text(render(summary, given.plan.name), encoding="utf-8", errors="replace")
    return {"page": str(page)}, f"wrote {page}"


def do_generate(given: Namespace) -> Answer:
    from satura.cli.generate import generate

    return generate(given)


def do_chat(given: Namespace) -> Answer:
    from satura.cli.chat import chat

    return chat(given)


def do_devices(_: Namespace) -> Answer:
    cpu, gpus = msgspec.to_builtins(host()), survey()
    facts = {name: value for name, value in cpu.items() if name not in ("rates", "gpu", "target")} | cpu["rates"]
    lines = ["cpu", *(f"  {name}: {value}" for name, value in facts.items())]
    data = {"cpu": cpu}
    for target, device in gpus.items():
        if isinstance(device, str):
            data[target], about = {"absent": device}, [f"absent: {device}"]
        else:
            data[target] = {name: value for name, value in msgspec.to_builtins(device).items() if name != "rates"}
            about = [f"{device.name}{', as its data file describes it' * is_described(target)}", _traits(device)]
        lines += [target, *(f"  {line}" for line in about)]
    return data, "\n".join(lines)


def _traits(device: Device) -> str:
    assert device.gpu
    gpu = device.gpu
    group = f"groups of up to {gpu.group_threads} threads and {in_bytes(gpu.group_shared)}"
    matrices = f"; matrices of {', '.join(gpu.matrix)}" if gpu.matrix else ""
    return f"{gpu.architecture}; {device.cores} multiprocessors; {group}; {gpu.bandwidth / 1e9:,.0f} GB/s{matrices}"


def do_cache_list(_: Namespace) -> Answer:
    entries = store.listing()
    lines, scope = [f"{store.location()}: {len(entries)} regions"], None
    for entry in entries:
        if scope != (scope := f"{entry['hardware']}; {entry['compiler']}"):
            lines += ["", scope]
        lines.append(f"  {in_seconds(entry['seconds']) if entry['seconds'] else 'not timed':>10}  {entry['label']}")
    if models := model_cache.listing():
        lines += ["", "language models"]
    for model in models:
        sizes = " for {} and {} positions".format(*model["sizes"]) if model["sizes"] else ""
        lines.append(f"  {model['bytes'] / 1e6:7.1f} MB  {model['model']}, {model['format']}, {model['device']}{sizes}")
    return {"path": str(store.location()), "regions": entries, "models": models}, "\n".join(lines)


def do_cache_clear(_: Namespace) -> Answer:
    store.clear()
    model_cache.clear()
    return {"path": str(store.location())}, f"cleared {store.location()}"


def do_cache_export(given: Namespace) -> Answer:
    count = store.export_file(_checked_output(given.file))
    return {"regions": count}, f"wrote {count} regions to {given.file}"


def do_cache_import(given: Namespace) -> Answer:
    count = store.import_file(given.file)
    return {"regions": count}, f"read {count} regions from {given.file}"


def _read_inputs(program: LoadedProgram, paths: Sequence[Path]) -> list[Array]:
    """A float32 file serves for a 16-bit input, since `run` and PyTorch can save bfloat16 only as float32."""
    arrays = [_read_array(path) for path in paths]
    for at, (path, array, argument) in enumerate(zip(paths, arrays, program.interface.arguments, strict=False)):
        wanted = argument.dtype
        if wanted.widened is not wanted and array.dtype.name == wanted.widened.name:
            with np.errstate(over="ignore"):
                arrays[at] = array.astype(wanted.numpy)
            if not np.array_equal(arrays[at].astype(np.float32), array, equal_nan=True):
                warnings.warn(f"the float32 values of {path} are rounded to {wanted.name}", stacklevel=1)
        elif wanted is DType.bfloat16 and array.dtype.name in ("int16", "uint16"):
            advice = "if those are its bits, save `array.view('V2')`"
            raise DTypeError(f"{path} holds {array.dtype.name}, but the plan takes bfloat16; {advice}")
    return arrays


def _read_array(path: Path) -> Array:
    with path.open("rb") as file:
        try:
            array: Array = np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, EOFError, MemoryError) as error:
            raise FileFormatError(f"{path} is not a .npy array of numbers: {error}") from error
    if array.dtype.kind != "V":
        return array
    # The format has no names for the types of ml_dtypes, and keeps only their size. Just one of them has two bytes.
    if array.dtype.names or array.itemsize != DType.bfloat16.itemsize:
        raise DTypeError(f"{path} holds records or a type such as float8 ({array.dtype}), which no plan takes")
    return array.view(DType.bfloat16.numpy)


def _checked_output(output: Path, *inputs: Path) -> Path:
    """Raise now, before work that may be long, if `output` cannot be written or is one of the inputs."""
    if output.is_dir() or not output.parent.is_dir():
        raise OptionError(f"the output {output} {'is a folder' if output.is_dir() else 'is in no folder that exists'}")
    if output.exists() and any(map(output.samefile, inputs)):
        raise OptionError(f"the output {output} is also an input, and would overwrite it")
    return output


def _flattened(result: Any, name: str) -> Iterator[tuple[str, Array]]:
    if isinstance(result, np.ndarray):
        yield name, result
    elif isinstance(result, Mapping | list | tuple):
        for key, part in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield from _flattened(part, f"{name}.{key}")
