"""Takes a term to native code for the search, by the steps of its device: schedule, price, print and build."""

from dataclasses import replace

from satura.codegen.cpu import kernels as c
from satura.codegen.gpu import kernels
from satura.cost.cpu import model
from satura.cost.gpu import model as gpu_model
from satura.egraph.choices import Choices
from satura.ir.tiles.gpu.program import GpuProgram
from satura.ir.tiles.in_place import overwritable
from satura.ir.tiles.program import CpuProgram, all_blocks, copied_slots, storage
from satura.ir.tiles.terms import Term
from satura.ir.tiles.verify import verify
from satura.plan.plan import Binary
from satura.runtime.binding import build_for
from satura.runtime.gpu import devices
from satura.schedule.cpu.arrange import arrange
from satura.schedule.cpu.inner_loops import with_inner_loops
from satura.schedule.cpu.scratch import with_shared_scratch
from satura.schedule.cpu.sorts import with_sort_calls
from satura.schedule.cpu.stores import with_streaming_stores
from satura.schedule.cpu.tile_fetches import with_fetches
from satura.schedule.gpu.arrange import arrange as arrange_threads
from satura.schedule.gpu.lower import lower_for_gpu
from satura.schedule.lower import lower
from satura.targets.device import Device


def schedule_term(
    term: Term, choices: Choices, device: Device, weights: int
) -> tuple[CpuProgram | GpuProgram, list[float]]:
    """The tile program, and the predicted seconds of each of its kernels."""
    if device.gpu and choices.config:
        lowered = lower_for_gpu(term, choices.config.in_rows)
        on_gpu = arrange_threads(lowered, device.gpu, choices.lanes, choices.pins, choices.config)
        return on_gpu, gpu_model.predict(on_gpu, device)
    program, cycles = arrange(lower(with_sort_calls(term)), device, choices.lanes, choices.pins)
    program = with_streaming_stores(program, device) if choices.streams else program
    program = with_fetches(with_shared_scratch(program), cycles, device)
    return program, model.predict(program, cycles, device, weights)


def generate_source(program: CpuProgram | GpuProgram, arguments: int, device: Device) -> Binary:
    """Verify and print a program. The binary has no code until `build_binary` compiles it."""
    verify(program.kernels)
    if isinstance(program, CpuProgram):
        return Binary(c.generate(with_inner_loops(program, device), arguments), b"", tuple(overwritable(program)))
    assert device.gpu
    # No kernel may be given one tensor twice. So an output takes an input's memory only where that saves a copy.
    pairs = []
    for at, kernel in enumerate(program.kernels):
        later = {storage(x) for block in all_blocks(program.kernels[at + 1 :]) for x in block.memories}
        earlier = {x for each in program.kernels[:at] for x in each.written}
        if (pair := copied_slots(kernel)) and pair[1] not in later and pair[0] not in earlier:
            pairs.append(pair)
    return Binary(kernels.generate(program, arguments, device.gpu), b"", tuple(pairs))


def build_binary(binary: Binary, device: Device, timeout: float | None = None) -> Binary:
    return replace(binary, code=build_for(device, binary.source.text, timeout))


def register_counts(binary: Binary, device: Device) -> list[int]:
    """The registers of each kernel of a cubin. One that spills counts as the device's limit plus its spilled bytes."""
    if not device.gpu or device.gpu.dialect != "cuda" or devices.is_emulated(device.target):
        return []
    from satura.runtime.cuda.nvrtc import usage

    used = usage(binary.code)
    own = (used[function.name] for function in binary.source.functions)
    return [device.registers + x.spilled_bytes if x.spilled_bytes else x.registers for x in own]


def can_be_timed(device: Device) -> bool:
    """An emulator's time says nothing about the device's, and a device that is only described may be absent."""
    return not devices.is_emulated(device.target) and not devices.is_described(device.target)
