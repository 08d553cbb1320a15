"""What NVRTC builds and reports."""

import re

import pytest
from packaging.version import Version

from satura.errors import ToolchainError
from satura.runtime.cuda import nvrtc
from satura.runtime.gpu.devices import build
from satura.targets.device import described

HUNGRY = """
extern "C" __global__ void __launch_bounds__(1024) spills(float *p, int n) {
    float a[70];
    _Pragma("unroll") for (int i = 0; i < 70; i++) a[i] = p[i * n];
    for (int j = 0; j < n; j++) _Pragma("unroll") for (int i = 0; i < 70; i++) a[i] = a[i] * a[(i + 7) % 70] + p[j];
    _Pragma("unroll") for (int i = 0; i < 70; i++) p[i * n] = a[i];
}
extern "C" __global__ void fixed(float *p) { __shared__ float s[100]; s[threadIdx.x] = *p; __syncthreads(); *p = s[4]; }
extern "C" __global__ void dynamic(float *p) { extern __shared__ float d[]; d[threadIdx.x] = 1 / *p; *p = d[4]; }
"""


@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_90", "sm_120"])
def test_usage_is_what_ptxas_reports(architecture):
    if architecture == "sm_120" and Version(nvrtc.version()) < Version("12.8"):
        pytest.skip("this NVRTC is older than the architecture")
    cubin, log = nvrtc.compile_text(HUNGRY, architecture, ["--ptxas-options=-v"])
    reported = {}
    for part in log.split("Compiling entry function '")[1:]:
        numbers = (re.search(rf"(\d+) {what}", part) for what in ("registers", "bytes stack frame", "bytes smem"))
        reported[part.partition("'")[0]] = nvrtc.Usage(*(int(found[1]) if found else 0 for found in numbers))
    assert nvrtc.usage(cubin) == reported
    assert (reported["spills"].spilled_bytes > 0, reported["fixed"].shared) == (True, 400)


def test_the_stack_frame_of_a_sine_is_no_spill():
    source = 'extern "C" __global__ void wave(double *p) { *p = sin(*p); }'
    cubin, log = nvrtc.compile_text(source, "sm_90", ["--ptxas-options=-v"])
    assert re.search(r"[1-9]\d* bytes stack frame, 0 bytes spill", log)
    assert nvrtc.usage(cubin)["wave"].spilled_bytes == 0


def test_nvrtc_reports_errors_and_timeouts():
    with pytest.raises(ToolchainError, match='"nonsense" is undefined'):
        build("__global__ void kernel0() { nonsense; }", described("h100"), timeout=60)
    with pytest.raises(ToolchainError, match="timed out"):
        build(HUNGRY, described("a100"), timeout=1e-6)
