"""Tells the user that PyTorch runs what Satura could not compile: a warning at their own line, or an error under
`strict`. The back end and `AtenRunner` call it.
"""

import contextlib
import re
import traceback
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import fx

from satura.errors import DeviceError, OpError, OptionError, SaturaError, ToolchainError, UnsupportedError
from satura.options import Options
from satura.runtime.toolchain import build

_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[1], Path(contextlib.__file__)
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_shown: defaultdict[str, dict[Any, Any]] = defaultdict(dict)  # For each file, its registry of warnings shown.


def is_setup_error(error: Exception) -> bool:
    """Whether only the user can mend this. Falling back to PyTorch would hide that Satura is not set up."""
    if not isinstance(error, ToolchainError):
        return isinstance(error, OptionError | DeviceError | OpError | Warning)
    try:
        build("int satura_probe(void) { return 0; }")
    except ToolchainError:
        return True
    return False  # The compiler works, so the fault lies in the code that it was given.


def report_fallback(what: str, options: Options, node: fx.Node | None = None, fault: Exception | None = None) -> None:
    """Warn that PyTorch runs `what`, or raise under `strict`. `fault` is the unexpected error behind it, if any."""
    problem = f"Satura cannot compile {what}"
    if fault:
        cause = str(fault).strip().partition("\n")[0]
        problem = f"Satura failed to compile {what} ({type(fault).__name__}: {cause})"
    if options.strict:
        if isinstance(fault, SaturaError):
            raise fault
        raise UnsupportedError(f"{problem}; without strict=True, PyTorch would run it") from fault
    file, line = _users_line(node)
    warnings.warn_explicit(f"{problem}, so PyTorch runs it", UserWarning, file, line, registry=_shown[file])


def _users_line(node: fx.Node | None) -> tuple[str, int]:
    """The line that `node` was traced from or, if that is PyTorch's own, the one that called the compiled function."""
    frames = [(frame.filename, frame.lineno or 0) for frame in traceback.extract_stack()]
    if node:
        frames += [(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
    own = [x for x in frames if not x[0].startswith("<eval_") and not any(map(Path(x[0]).is_relative_to, _LIBRARIES))]
    return (own or frames)[-1]
