"""The table of matrix instructions. A device's description names its rows, and schedule/gpu matches contractions
against them. Each multiplies two factors and adds the product to sums in float32."""

from typing import Literal, NamedTuple

from satura.ir.dtypes import DType

WARPGROUP_BITS = 7  # A warpgroup is four consecutive warps.
WARPGROUP = 1 << WARPGROUP_BITS
WARPGROUP_ARCHITECTURE = "sm_90"  # Later ones have other instructions in their place.


class Instruction(NamedTuple):
    type: str  # of its factors, as the dialect spells it
    stored: DType  # of its factors in memory
    side: int  # the rows that one warp computes
    depth: int
    # "registers": each thread holds known elements of both factors, as for `mma.sync`.
    # "opaque": the hardware hides which thread holds which element, so they pass through shared memory.
    # "descriptors": a warpgroup works in the background on factors that lie in shared memory, as for `wgmma`.
    operands: Literal["registers", "opaque", "descriptors"]
    speed: float = 1  # as a multiple of the device's `matrix_rate`


# Where several fit a contraction, the first is taken.
INSTRUCTIONS = {
    "f16 by warpgroups": Instruction("f16", DType.float16, 16, 16, "descriptors", 1.55),
    "bf16 by warpgroups": Instruction("bf16", DType.bfloat16, 16, 16, "descriptors", 1.55),
    "f16": Instruction("f16", DType.float16, 16, 16, "registers"),
    "bf16": Instruction("bf16", DType.bfloat16, 16, 16, "registers"),
    "tf32 by warpgroups": Instruction("tf32", DType.float32, 16, 8, "descriptors", 0.77),
    "tf32": Instruction("tf32", DType.float32, 16, 8, "registers", 0.5),
    "f32": Instruction("f32", DType.float32, 8, 8, "opaque"),
}
