"""What the manual of a released version told users to import."""

from importlib import import_module
from importlib.metadata import entry_points

import pytest

import satura

TUTORIAL = {
    "cost.device:Device": "targets.device:Device",
    "frontends.tensor:node_of": "frontends.tensor.tensor:node_of",
    "frontends.tracing:tracing": "frontends.tensor.tracing:tracing",
    "ir.nodes:Graph": "ir.graph.nodes:Graph",
    "ir.printing:show": "ir.graph.printing:show",
    "rewrite.naming:name_axes": "partition.naming:name_axes",
    "rewrite.regions:partition": "partition.regions:partition",
    "rewrite.saturate:Limits": "egraph.saturate:Limits",
    "rewrite.space:Space": "egraph.space:SearchSpace",
    "schedule.printing:Names": "ir.tiles.printing:Names",
    "schedule.printing:describe_kernel": "ir.tiles.printing:describe_kernel",
    "search.modelled:Search": "search.modelled.evolution:ModelledSearch",
    "torch_backend:backend": "torch.backend:backend",
    "cli:main": "cli.arguments:main",
    "onnx:Backend": "onnx.backend:Backend",
}


def resolve(name):
    module, _, attribute = name.partition(":")
    return getattr(import_module(f"{satura.__name__}.{module}"), attribute)


@pytest.mark.parametrize(("old", "new"), TUTORIAL.items())
def test_an_old_name_gives_todays_object(old, new):
    assert resolve(old) is resolve(new)


def test_the_installed_back_end_loads():
    assert entry_points(group="torch_dynamo_backends")["satura"].load() is resolve("torch.backend:backend")
