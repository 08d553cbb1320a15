"""Gives the user's name for an FX node: the path of the module that it came from, as `named_modules` spells it."""

import re
from collections.abc import Mapping
from functools import lru_cache

from torch import fx

# Dynamo writes a path as an expression over the variables of the frame that it compiled: `L['self'].blocks[0].fc`.
_ROOT = re.compile(r"([LG])\['(\w+)'\]")
_SUBSCRIPT = re.compile(r"""(?:\._modules)?\[(?:'(.*?)'|"(.*?)"|(-?\d+))\]""")
_GETATTR = re.compile(r"""getattr\((.*), ['"](.*?)['"]\)""")
_OWN = ("self", "fn")  # The second is what Dynamo's wrapper calls a module of `torch.nn`.


def layer_of(node: fx.Node, places: Mapping[str, str] | None = None) -> str:
    """An op that is in no submodule goes by its own name.

    After a graph break, one graph may serve many modules. `places` then has the path of each in this call, by the
    variable that holds it.
    """
    places = places or {}
    variable, rest = _source(node)
    start = places.get(variable, "" if variable in _OWN else variable)
    path = ".".join(step for step in f"{start}.{rest}".split(".") if step not in ("", "_orig_mod"))
    backward = node.meta.get("partitioner_tag") == "is_backward"
    return f"{path or op_name(node)}{' (backward)' * backward}"


def op_name(node: fx.Node) -> str:
    packet = getattr(node.target, "overloadpacket", None)
    return str(packet or getattr(node.target, "__name__", node.target))


def _source(node: fx.Node) -> tuple[str, str]:
    """The variable from which the node's module was reached, and the path from there."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    sources = [_parsed(str(path)) for path, _ in (stack or {}).values()] or [("self", "")]
    # A module that a layer calls but does not own, such as a global one, counts as a part of that layer.
    return next(source for source in reversed(sources) if source[0] == sources[0][0])


@lru_cache(maxsize=1 << 12)
def _parsed(path: str) -> tuple[str, str]:
    path = path.replace("L['args'][0]", "L['self']")  # That is how a decorator of `forward` sees it.
    while path.startswith("getattr(") and (plain := _GETATTR.sub(r"\1.\2", path)) != path:
        path = plain
    if not (root := _ROOT.match(path)):
        return "self", path  # Export writes plain paths.
    rest = _SUBSCRIPT.sub(lambda found: f".{found[found.lastindex or 0]}", path[root.end() :])
    if root[2].startswith("__import_"):  # A global of another file is read through that file's module.
        variable, _, rest = rest.lstrip(".").partition(".")
        return variable, rest
    return root[2], rest
