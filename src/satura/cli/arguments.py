"""The entry point of `satura`: it parses the arguments, runs a command, prints its result and returns a status."""

import argparse
import json
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from satura import __version__
from satura.errors import SaturaError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="satura", description="A tensor compiler that finds its kernels by search.")
    parser.add_argument("--version", action="version", version=f"satura {__version__}")
    parser.set_defaults(json=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str, under: str = "") -> argparse.ArgumentParser:
        added = (actions if under else commands).add_parser(name, help=summary, description=summary)
        added.set_defaults(command=f"{under}_{name}".lstrip("_"))
        if name != "demo":  # It has no default, so that `cache --json list` is not reset by `list`.
            added.add_argument(
                "--json", action="store_true", default=argparse.SUPPRESS, help="print the result as JSON"
            )
        return added

    demo = command("demo", "derive an attention kernel, and time a published model against PyTorch")
    demo.add_argument("--budget", type=float, default=5, help="seconds of measured search for each (default: 5)")

    compiler = command("compile", "compile an ONNX model, or a program that torch.export.save wrote, to a plan file")
    compiler.add_argument("model", type=Path, help="an .onnx file, or a .pt2 file that you trust")
    compiler.add_argument("inputs", type=Path, nargs="*", help=".npy examples (default: the shapes in the file)")
    compiler.add_argument("-o", "--output", type=Path, help="the plan file (default: the model's name, as .satura)")
    compiler.add_argument("--device", help="the device that the plan runs on (default: cpu, or any WebGPU with --web)")
    compiler.add_argument("--web", type=Path, metavar="FOLDER", help="write an ES module and a page for a browser")
    compiler.add_argument("--budget", type=float, default=10, help="seconds of measured search (default: 10)")
    compiler.add_argument("--tolerance", type=float, default=0, help="relative error to trade for speed (default: 0)")
    compiler.add_argument("--cluster", help="the address of a Dask scheduler whose workers time candidates")

    run, bench = command("run", "run a plan on .npy inputs"), command("bench", "time a plan or an ONNX model")
    explain = command("explain", "show a plan's loop nests, the rules behind them, and their times")
    bench.add_argument("plan", type=Path, help="an .onnx file, or a plan file that you trust: it holds native code")
    for each in (run, explain):
        each.add_argument("plan", type=Path, help="a plan file that you trust: it holds native code")
    run.add_argument("inputs", type=Path, nargs="*", help="one .npy file for each input")
    run.add_argument("-o", "--output", type=Path, help="write the results to this .npz file, or the only one to a .npy")
    bench.add_argument("inputs", type=Path, nargs="*", help=".npy inputs (default: made up, at the tuned sizes)")
    bench.add_argument("--against", choices=["onnxruntime"], help="also time the .onnx file there, and compare answers")
    bench.add_argument("--budget", type=float, default=10, help="seconds of search for an .onnx file (default: 10)")
    bench.add_argument("--seconds", type=float, default=2, help="how long to run (default: 2)")
    bench.add_argument("--profile", action="store_true", help="also time each kernel, under the model's layer names")
    bench.add_argument(
        "--html", type=Path, nargs="?", const=Path(), metavar="PAGE", help="write the profile as one page"
    )
    explain.add_argument(
        "--html", type=Path, nargs="?", const=Path(), metavar="PAGE", help="write one self-contained page"
    )

    generate = command("generate", "generate text with a language model")
    generate.add_argument("--prompt", help="the text to answer or to continue (default: standard input)")
    generate.add_argument("--raw", action="store_true", help="continue the prompt, with no chat template")
    generate.add_argument("--explain", action="store_true", help="show the plan of a decode step, and generate nothing")
    for each in (generate, command("chat", "talk to a language model, a line at a time")):
        _add_language_model(each)

    command("devices", "list the devices, as the cost model sees them")

    cache = command("cache", "list, clear, export or import what searches have found (default: list)")
    cache.set_defaults(command="cache_list")
    actions = cache.add_subparsers(metavar="ACTION")
    command("list", "list the remembered regions and the compiled language models", "cache")
    command("clear", "forget everything", "cache")
    command("export", "write the cache to a file", "cache").add_argument("file", type=Path)
    command("import", "add an exported cache that you trust to this one", "cache").add_argument("file", type=Path)
    return parser


def _add_language_model(parser: argparse.ArgumentParser) -> None:
    add, floats = parser.add_argument, ("f32", "bf16", "f16")
    add("model", help="a Hugging Face name, a folder, or a GGUF file")
    add("--system", help="the system prompt (default: the chat template's own)")
    add("--tokens", type=int, help="the most tokens to generate (default: 256, or the model's own limit if less)")
    add("--stop", action="append", metavar="TEXT", help="end before this text; it may be given several times")
    add("--weights", choices=(*floats, "int8", "int4"), help="(default: as they are published)")
    add("--cache", choices=floats, help="the format of keys and values (default: f32, or f16 with quantised weights)")
    add("--device", default="cpu", help="the device that the model runs on (default: cpu)")
    add("--budget", type=float, help="seconds of measured search (default: 10, when compiling)")
    add("--temperature", type=float, help="0 is greedy (default: 0, or 1 with --top-p, --top-k or --min-p)")
    add("--top-p", type=float, help="draw from the likeliest tokens that have this chance together")
    add("--top-k", type=int, help="draw from this many of the likeliest tokens")
    add("--min-p", type=float, help="draw from the tokens that have this share of the likeliest one's chance")
    add("--repetition-penalty", type=float, help="above 1, tokens that have occurred are less likely")
    add("--seed", type=int, help="makes the draws repeatable")


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(arguments)

    from satura.cli import commands  # Late, so that --help does not wait for the compiler to load.

    # SIGTERM unwinds as Ctrl-C does, so that workers and temporary files are gone by the time the command has ended.
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"satura: warning: {message}", file=sys.stderr)
            data, text = getattr(commands, f"do_{given.command}")(given)
    except (SaturaError, OSError, IndexError, ZeroDivisionError, MemoryError) as error:
        print(f"satura: {str(error) or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("satura: interrupted", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, usual)
    if given.json or text:
        try:
            print(json.dumps(data, indent=1) if given.json else text, flush=True)
        except BrokenPipeError:  # The reader, such as `head`, has had enough. Python would flush again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
