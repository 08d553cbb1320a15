"""The table of ATen rules. The `*_rules.py` modules fill it, and `lowering.py` looks ops up in it."""

from collections.abc import Callable
from typing import Any, TypeVar

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}


def lowers(names: str) -> Callable[[R], R]:
    """Register a rule for the ops in `names`, such as "add" (every overload), "max.dim" or "prims::iota".

    A rule takes the Spec of the op's result (a list if it has several), then the op's arguments with nodes for tensors.
    It may raise UnsupportedError, or give None for a result that it does not compute. Results are cast afterwards.
    """

    def enter(rule: R) -> R:
        for name in names.split():
            RULES[name if "::" in name else f"aten::{name}"] = rule
        return rule

    return enter


def rule_for(op: Any) -> Rule | None:
    schema = op._schema
    return RULES.get(f"{schema.name}.{schema.overload_name or 'default'}") or RULES.get(schema.name)
