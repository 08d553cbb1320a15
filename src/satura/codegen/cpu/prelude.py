"""Prints the first lines of a C file, which ask `vector.h` for no more than the rest of the file needs."""

import re

# The functions of vector_elementary.h, which the compiler need not parse for most kernels.
_IN_BOTH_TYPES = "expm1|log|log1p|pow|erfc|a?sinh?|a?cosh?|tan|atan[h2]?|fmod|mod|floordiv"
_ELEMENTARY = re.compile(rf"\b(?:(?:{_IN_BOTH_TYPES})_f(?:32|64)|(?:exp|erf|tanh)_f64)\b")


def prelude(lanes: int, code: str, has_users_code: bool) -> str:
    """A user's C gets the whole header, with operators for every type of vector."""
    names = [] if has_users_code else ["PAIRED", *["NO_ELEMENTARY"] * (not _ELEMENTARY.search(code))]
    headers = ["vector.h", *["matrices.h"] * ("begin_matrices(" in code)]
    lines = [*(f"#define {x}" for x in (f"LANES {lanes}", *names)), *(f'#include "{x}"' for x in headers)]
    return "\n".join(lines) + "\n"
