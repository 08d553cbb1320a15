"""The table of matrix instructions. A device's description names its rows, and schedule/gpu matches contractions
against them. Each multiplies two factors and adds the product to sums in float32, or for bytes in int32."""

from typing import NamedTuple

from satura.ir.dtypes import DType

WARPGROUP_BITS = 7  # A warpgroup is four consecutive warps.
WARPGROUP = 1 << WARPGROUP_BITS
WARPGROUP_ARCHITECTURE = "sm_90"  # Later ones have other instructions in their place.


Digits = tuple[tuple[int, int | None], ...]  # as `Digit`s: a size, and the lowest lane bit or else a register


class Fragment(NamedTuple):
    """Which lane holds which elements of an 8 x 8 matrix. Each has two that are adjacent in a row."""

    down: Digits
    across: Digits
    turns_right: bool  # whether the right factor is held transposed, with its depth across


NVIDIA = Fragment(((8, 2),), ((2, None), (4, 0)), turns_right=True)
# Metal's specification leaves this open. Apple's MLX relies on it, and a device that differs fails the self-test.
APPLE = Fragment(((4, 1), (2, 4)), ((2, None), (2, 0), (2, 3)), turns_right=False)


class Instruction(NamedTuple):
    type: str  # of its factors, as the prelude spells it
    stored: DType  # of its factors in memory
    side: int  # the rows that one warp computes
    depth: int
    fragment: Fragment = NVIDIA
    speed: float = 1  # as a multiple of the device's `matrix_rate`
    by_warpgroups: bool = False  # It works in the background, on factors in shared memory that descriptors point to.
    term: str = "mul"  # the function of two elements that it sums

    @property
    def takes_pairs(self) -> bool:
        """Whether a register holds two elements of a factor."""
        return self.fragment is NVIDIA and self.stored.itemsize == 2


# Where several fit a contraction, the first is taken. Those of float32 take any narrower factors too.
INSTRUCTIONS = {
    "f16 by warpgroups": Instruction("f16", DType.float16, 16, 16, speed=1.55, by_warpgroups=True),
    "bf16 by warpgroups": Instruction("bf16", DType.bfloat16, 16, 16, speed=1.55, by_warpgroups=True),
    "f16": Instruction("f16", DType.float16, 16, 16),
    "bf16": Instruction("bf16", DType.bfloat16, 16, 16),
    "tf32 by warpgroups": Instruction("tf32", DType.float32, 16, 8, speed=0.77, by_warpgroups=True),
    "tf32": Instruction("tf32", DType.float32, 16, 8, speed=0.5),
    # Its elements are words of four bytes, which lie in the registers as TF32's numbers do.
    "u8i8": Instruction("u8i8", DType.int32, 16, 8, speed=0.5, term="dot_u8_i8"),
    "f16 by SIMD groups": Instruction("f16", DType.float16, 8, 8, APPLE),
    "f32": Instruction("f32", DType.float32, 8, 8, APPLE),
}
