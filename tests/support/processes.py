"""Runs part of a test in a process of its own."""

import os
import subprocess
import sys


def in_new_process(script, *args, **environment):
    """Run a script, which may be indented and may import whatever the test can, and require that it succeeds.

    OpenMP reads its settings once in a process. Here it has two threads, unless `environment` says otherwise.
    """
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
    defaults = {"OMP_NUM_THREADS": "2", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", f"if True:\n {script}", *args]
    result = subprocess.run(
        command, env=inherited | defaults | environment, capture_output=True, text=True, timeout=600, check=False
    )
    assert result.returncode == 0, result.stderr
    return result
