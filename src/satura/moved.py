"""Old names of the modules that a released tutorial imports. `satura/__init__.py` makes them importable."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each old module: where its contents are now, and the new name of any that has one.
_MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "satura.cost.device": ("targets.device", {}),
    "satura.frontends.tracing": ("frontends.tensor.tracing", {}),
    "satura.ir.nodes": ("ir.graph.nodes", {}),
    "satura.ir.printing": ("ir.graph.printing", {}),
    "satura.rewrite": ("egraph", {}),
    "satura.rewrite.naming": ("partition.naming", {}),
    "satura.rewrite.regions": ("partition.regions", {}),
    "satura.rewrite.saturate": ("egraph.saturate", {}),
    "satura.rewrite.space": ("egraph.space", {"Space": "SearchSpace"}),
    "satura.schedule.printing": ("ir.tiles.printing", {}),
}


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        home, renamed = _MOVED[module.__name__]
        contents = {name: x for name, x in vars(import_module(f"satura.{home}")).items() if name[0] != "_"}
        vars(module).update(contents | {old: contents[new] for old, new in renamed.items()})


sys.meta_path.append(_MovedModules())
