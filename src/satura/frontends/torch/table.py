"""The table of ATen lowerings.

A rule takes the Spec of the op's result (a list of them if it has several), then the op's own
arguments with nodes for tensors. It may raise UnsupportedError, and may give None for a result
that it does not compute. Results are cast to the dtype of their Spec afterwards.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}


def lowers(names: str) -> Callable[[R], R]:
    """Enter a rule for ops such as "add", for every overload, "max.dim" or "prims::iota"."""

    def enter(rule: R) -> R:
        for name in names.split():
            RULES[name if "::" in name else f"aten::{name}"] = rule
        return rule

    return enter


def rule_for(op: Any) -> Rule | None:
    schema = op._schema
    return RULES.get(f"{schema.name}.{schema.overload_name or 'default'}") or RULES.get(schema.name)
