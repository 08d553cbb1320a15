import functools

import pytest

from satura.runtime.cpu import roofs

_MEASURED = {name: functools.cache(getattr(roofs, name)) for name in ("operations_per_second", "bytes_per_second")}


@pytest.fixture(autouse=True)
def _roofs_measured_once(monkeypatch, request):
    """Each profile would measure them again. A test without a compiler needs it to."""
    for name, function in _MEASURED.items() if "without_a_compiler" not in request.node.name else ():
        monkeypatch.setattr(roofs, name, function)
