"""Reads this machine's CPU from the operating system: its `Device` for the compiler, and its instruction set for the
keys of cached code."""

import functools
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from satura.targets.device import Device, described
from satura.targets.dots import instructions_of

# Linux also lists flags for timers, mitigations and virtualisation, which differ between machines that are alike.
_X86_EXTENSIONS = re.compile(r"\b(?:s?sse\d|avx|fma|f16c|bmi|popcnt|movbe|abm|adx|gfni|amx|apx|xop)\w*")


@functools.cache
def instruction_set() -> tuple[str, ...]:
    """What native code built here may rely on: the system, the architecture, and its extensions."""
    if sys.platform == "darwin":
        features = _optional_features(_fields(_sysctl()))
    else:
        info = _fields(_read(Path("/proc/cpuinfo")).partition("\n\n")[0])
        features = info.get("Features", "").split() + _X86_EXTENSIONS.findall(info.get("flags", ""))
    return sys.platform, platform.machine(), *sorted(features)


@functools.cache
def host() -> Device:
    """This machine, with the cores that the process may run on."""
    if sys.platform == "darwin":
        return describe_macos(_sysctl(), platform.machine())
    cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [*range(os.cpu_count() or 1)]
    return describe_linux(Path("/"), platform.machine(), cpus)


def describe_linux(root: Path, machine: str, cpus: list[int]) -> Device:
    """The device that `proc` and `sys` under `root` describe."""
    info = _fields(_read(root / "proc/cpuinfo").partition("\n\n")[0])
    cpu = root / f"sys/devices/system/cpu/cpu{cpus[0]}"
    sizes = {
        _read(cache / "level"): _number(_read(cache / "size"))
        for cache in cpu.glob("cache/index*")
        if _read(cache / "type") != "Instruction"
    }
    hertz = _number(_read(cpu / "cpufreq/cpuinfo_max_freq")) * 1e3 or _number(info.get("cpu MHz", "")) * 1e6
    lanes, registers = _vector_unit(machine, info.get("flags", ""))
    caches = _caches(sizes.get("1", 0), sizes.get("2", 0), sizes.get("3", 0))
    name = info.get("model name", machine)
    flags = " ".join(info.get(key, "") for key in ("flags", "Features", "vendor_id")).split()
    gigahertz = hertz / 1e9 or described("cpu").gigahertz
    is_zen = "AuthenticAMD" in flags and lanes >= 8
    rates = described("zen" if is_zen else "xeon" if "Xeon" in name and lanes == 16 else "cpu").rates
    return Device(
        name, len(cpus), lanes, registers, caches, gigahertz, rates, instructions=instructions_of(flags, lanes)
    )


def describe_macos(sysctl: str, machine: str) -> Device:
    """The device that the output of `sysctl hw machdep.cpu` describes: on Apple silicon, its performance cores."""
    info = _fields(sysctl)

    def hardware(key: str) -> float:
        return _number(info.get(f"hw.perflevel0.{key}") or info.get(f"hw.{key}", ""))

    lanes, registers = _vector_unit(machine, info.get("machdep.cpu.leaf7_features", ""))
    l2 = hardware("l2cachesize")
    # Apple silicon has no L3, and a cluster of cores shares one large L2.
    caches = _caches(hardware("l1dcachesize"), l2 / (hardware("cpusperl2") or 1), hardware("l3cachesize") or l2)
    cores = int(hardware("physicalcpu")) or os.cpu_count() or 1
    name = info.get("machdep.cpu.brand_string", machine)
    gigahertz = hardware("cpufrequency") / 1e9 or described("cpu").gigahertz
    flags = [*_optional_features(info), *info.get("machdep.cpu.leaf7_features", "").lower().split()]
    return Device(name, cores, lanes, registers, caches, gigahertz, instructions=instructions_of(flags, lanes))


def _optional_features(sysctl: dict[str, str]) -> list[str]:
    return [key.rpartition(".")[2] for key, value in sysctl.items() if key.startswith("hw.optional") and value == "1"]


def _vector_unit(machine: str, features: str) -> tuple[int, int]:
    """The lanes of a vector register, and the number of registers."""
    if machine in ("aarch64", "arm64"):
        return 4, 32
    flags = features.lower().split()
    if "avx512f" in flags and "avx512dq" in flags:
        return 16, 32
    return (8 if "avx2" in flags else 4), 16


def _caches(l1: float, l2: float, l3: float) -> tuple[int, int, int]:
    usual = described("cpu").caches
    return int(l1) or usual[0], int(l2) or usual[1], int(l3) or usual[2]


def _fields(text: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in text.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _number(text: str) -> float:
    """The value of "2450.5" or "512K", and 0 for anything else."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([KM]?)", text)
    return float(found[1]) * {"": 1, "K": 1 << 10, "M": 1 << 20}[found[2]] if found else 0


def _read(path: Path) -> str:
    try:
        with path.open(errors="replace") as file:
            return file.read(8192).strip()  # Enough for the first processor in cpuinfo; the rest is slow to read.
    except OSError:
        return ""


def _sysctl() -> str:
    try:
        command = ["/usr/sbin/sysctl", "hw", "machdep.cpu"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout
    except OSError:
        return ""
