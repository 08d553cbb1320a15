"""The table of a CPU's dot-product instructions. Their meanings are the `DOTS` of `ir/functions.py`.
`rewrites/dots.py` matches products against the meanings, and `schedule/cpu` matches blocks against the rows."""

from collections.abc import Collection
from typing import NamedTuple


class Instruction(NamedTuple):
    dot: str
    lanes: int
    needs: str  # the processor's flags
    slots: float = 1  # its time, in multiply-adds of one vector
    rows: int = 1  # With more, it multiplies matrices of so many rows, `lanes` columns, and a depth of `lanes` words.


# Of those that a processor has for one meaning and one number of rows, the first is taken.
INSTRUCTIONS = {
    "tdpbusd": Instruction("dot_u8_i8", 16, "amx_int8 amx_bf16", slots=40, rows=16),
    "tdpbf16ps": Instruction("dot_bf16", 16, "amx_int8 amx_bf16", slots=40, rows=16),
    "vpdpbusd": Instruction("dot_u8_i8", 16, "avx512_vnni"),
    "vpdpbusd ymm": Instruction("dot_u8_i8", 8, "avx_vnni"),
    "sdot": Instruction("dot_i8", 4, "asimddp"),
    "sdot on macOS": Instruction("dot_i8", 4, "FEAT_DotProd"),
    "vpdpwssd": Instruction("dot_i16", 16, "avx512_vnni"),
    "vpdpwssd ymm": Instruction("dot_i16", 8, "avx_vnni"),
    "vpmaddwd": Instruction("dot_i16", 16, "avx512bw", slots=2),
    "vpmaddwd ymm": Instruction("dot_i16", 8, "avx2", slots=1.3),
    "vpmaddubsw": Instruction("dot_u8_i7", 16, "avx512bw", slots=3),
    "vpmaddubsw ymm": Instruction("dot_u8_i7", 8, "avx2", slots=2),
    "vdpbf16ps on Intel": Instruction("dot_bf16", 16, "avx512_bf16 GenuineIntel", slots=4),
    "vdpbf16ps": Instruction("dot_bf16", 16, "avx512_bf16"),
}


def instructions_of(flags: Collection[str], lanes: int) -> tuple[str, ...]:
    found: dict[tuple[str, int], str] = {}
    for name, row in INSTRUCTIONS.items():
        if row.lanes == lanes and all(flag in flags for flag in row.needs.split()):
            found.setdefault((row.dot, row.rows), name)
    return tuple(found.values())
