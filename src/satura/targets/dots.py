"""Which processors have the dot-product instructions, whose meanings are the `DOTS` of `ir/functions.py`.
`rewrites/dots.py` matches products against those of a device. Integer sums wrap around, and never saturate."""

from collections.abc import Collection

# For each number of lanes, the flags of which a processor needs one. The fastest instructions come first.
_FEATURES: dict[str, dict[int, tuple[str, ...]]] = {
    "dot_u8_i8": {16: ("avx512_vnni",), 8: ("avx_vnni",)},  # vpdpbusd
    "dot_i8": {4: ("asimddp", "FEAT_DotProd")},  # sdot
    "dot_i16": {16: ("avx512bw",), 8: ("avx2",)},  # vpdpwssd, or else vpmaddwd
    "dot_bf16": {16: ("avx512_bf16",)},  # vdpbf16ps
}


def dots_of(flags: Collection[str], lanes: int) -> tuple[str, ...]:
    return tuple(name for name, needs in _FEATURES.items() if any(x in flags for x in needs.get(lanes, ())))
