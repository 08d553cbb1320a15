import ctypes
import os

import pytest

from satura.runtime.toolchain import build
from satura.targets.device import Device
from satura.targets.host import describe_linux, describe_macos, host


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def test_the_host_has_the_lanes_that_the_compiler_finds():
    source = f"""
        #define LANES {host().lanes}
        #include "vector.h"
        #if defined(__AVX512DQ__)
        int lanes(void) {{ return 16; }}
        #elif defined(__AVX2__)
        int lanes(void) {{ return 8; }}
        #else
        int lanes(void) {{ return 4; }}
        #endif
    """
    assert ctypes.CDLL(str(build(source))).lanes() == host().lanes


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="no affinity masks here")
def test_cores_come_from_the_affinity_mask(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 5, 7})
    assert host.__wrapped__().cores == 3


@pytest.mark.parametrize(
    ("flags", "lanes", "registers", "dots"),
    [
        ("avx2 avx512f avx512dq avx512bw avx512_vnni", 16, 32, ("vpdpbusd", "vpdpwssd", "vpmaddubsw")),
        ("avx avx2", 8, 16, ("vpmaddwd ymm", "vpmaddubsw ymm")),
        ("sse2 avx", 4, 16, ()),
    ],
)
def test_linux_on_x86(tmp_path, flags, lanes, registers, dots):
    write(
        tmp_path, {"proc/cpuinfo": f"model name\t: Chip\ncpu MHz\t\t: 2500.000\nflags\t\t: {flags}\n\nmodel name: No"}
    )
    caches = [(1, "Data", "48K"), (1, "Instruction", "32K"), (2, "Unified", "1280K"), (3, "Unified", "54M")]
    for index, (level, kind, size) in enumerate(caches):
        write(
            tmp_path / f"sys/devices/system/cpu/cpu2/cache/index{index}", {"level": level, "type": kind, "size": size}
        )
    expected = Device("Chip", 2, lanes, registers, (48 << 10, 1280 << 10, 54 << 20), 2.5, instructions=dots)
    assert describe_linux(tmp_path, "x86_64", [2, 3]) == expected


def test_a_xeon_with_a_mesh_has_a_slower_l3_and_a_zen_a_faster_one(tmp_path):
    def from_l3(name, flags, vendor="GenuineIntel"):
        write(tmp_path, {"proc/cpuinfo": f"vendor_id: {vendor}\nmodel name: {name}\nflags: {flags}"})
        return describe_linux(tmp_path, "x86_64", [0]).rates.per_byte[1]

    wide = "avx2 avx512f avx512dq"
    assert from_l3("Intel(R) Xeon(R) Gold", wide) > from_l3("Intel(R) Xeon(R) E5", "avx2")
    assert from_l3("Intel(R) Xeon(R) E5", "avx2") > from_l3("AMD EPYC", wide, "AuthenticAMD")


def test_defaults_stand_in_for_what_cannot_be_read(tmp_path):
    for device in (describe_linux(tmp_path, "aarch64", [0]), describe_macos("", "arm64")):
        assert (device.lanes, device.registers) == (4, 32)
        assert 0 < device.caches[0] < device.caches[1] < device.caches[2]
        assert device.cores >= 1
        assert device.gigahertz > 0


def test_apple_silicon_is_its_performance_cores():
    sysctl = """
        hw.physicalcpu: 10
        hw.l1dcachesize: 65536
        hw.perflevel0.physicalcpu: 8
        hw.perflevel0.l1dcachesize: 131072
        hw.perflevel0.l2cachesize: 12582912
        hw.perflevel0.cpusperl2: 4
        machdep.cpu.brand_string: Apple M1 Pro
    """
    device = describe_macos(sysctl, "arm64")
    assert (device.name, device.cores, device.caches) == ("Apple M1 Pro", 8, (128 << 10, 3 << 20, 12 << 20))
