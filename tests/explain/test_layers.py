"""The user's names in `explain()`: through front ends, rewrites, the memo and plan files."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from torch import fx, nn

import satura
from satura.compiler.predefined import calls_in
from satura.explain.attribution import layers_of
from satura.frontends.torch.exported import functional_graph
from satura.frontends.torch.layers import layer_of
from satura.frontends.torch.partition import partition
from satura.rewrites import borders, layouts, linear, precision, winograd
from satura.rewrites.proposal import MatchContext, rewritten
from satura.search.cache import store
from satura.search.graph.partitioned import PartitionedGraph
from satura.targets.host import host

HOSTILE = '*/ "<b>\n\x1b[2J ü'


class Wired(nn.Module):
    def __init__(self, wiring, **layers):
        super().__init__()
        self.wiring = wiring
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.wiring(self, x)


def dense(inputs=32, outputs=32):
    return nn.Linear(inputs, outputs, bias=False)


def graph_of(module, x):
    source = functional_graph(module.eval(), (x,))
    weights = source.weights()
    [piece] = partition(source.module, [*weights, x], range(len(weights))).steps
    return piece.graph


def names_by_region(graph, rule=None):
    parts = PartitionedGraph(graph, host(), calls_in)
    if rule:
        stored = frozenset(x for region in parts.regions for x in region.outputs)
        replacements = {a: b for x in rule(MatchContext(graph, stored)) for a, b in x.replacements.items()}
        assert replacements
        parts = PartitionedGraph(rewritten(graph, replacements), host(), calls_in)
    return [set(layers_of(region)) for region in parts.regions if not region.fixed]


def test_merged_products_have_the_names_of_all_their_parts_and_no_others():
    def wiring(self, x):
        x = self.q(x) * self.k(x)
        return self.a(x) * self.b(x)

    graph = graph_of(Wired(wiring, q=dense(), k=dense(), a=dense(), b=dense()), torch.ones(8, 32))
    found = [names - {"aten.mul"} for names in names_by_region(graph, linear.merge_products)]
    assert [names for names in found if names] == [{"q", "k"}, {"a", "b"}]


def test_a_layer_that_is_folded_into_another_keeps_its_name():
    chain = Wired(lambda self, x: self.up(self.down(x)), down=dense(32, 64), up=dense(64, 32))
    assert names_by_region(graph_of(chain, torch.ones(8, 32)), linear.reassociate) == [{"down", "up"}]
    both = Wired(lambda self, x: self.base(x) + self.extra(x), base=dense(), extra=dense())
    assert names_by_region(graph_of(both, torch.ones(8, 32)), linear.add_products) == [{"base", "extra", "aten.add"}]


@pytest.mark.slow
@pytest.mark.parametrize("rule", [layouts.fold_innermost, winograd.winograd], ids=lambda rule: rule.__name__)
def test_a_rewrite_of_every_layer_mixes_no_names(rule):
    layers = nn.Sequential(*(nn.Conv2d(32, 32, 3, padding=1, bias=False) for _ in range(3)))
    found = names_by_region(graph_of(layers, torch.ones(1, 32, 16, 16)), rule)
    assert [min(names) for names in found] == sorted(min(names) for names in found)
    assert {"0", "1", "2"} <= {"".join(sorted(names)) for names in found} <= {"0", "01", "1", "12", "2"}


def test_a_new_border_parts_the_names():
    layers = nn.Sequential(dense(32, 512), nn.ReLU(), dense(512, 32))
    graph = graph_of(layers, torch.ones(64, 32))
    assert names_by_region(graph) == [{"0", "1", "2"}]
    assert names_by_region(graph, borders.store_between) == [{"0", "1"}, {"2"}]


def test_names_survive_the_passes_for_gpus():
    layers = Wired(lambda self, x: self.conv(x).cumsum(1), conv=nn.Conv1d(4, 4, 3, padding=1)).half()
    graph = graph_of(layers, torch.ones(1, 4, 8).half())
    changed = precision.widened_late(precision.without_float64(graph, "webgpu"))
    assert changed != graph
    assert set().union(*names_by_region(changed)) == {"conv", "aten.cumsum"}


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("L['self'].blocks[3].fc", "blocks.3.fc"),
        ("L['fn'].0", "0"),
        ("L['self'].heads._modules[\"it's\"]", "heads.it's"),
        ("L['self']._modules['a']._orig_mod.b", "a.b"),
        ("getattr(getattr(L['self'].body, '1').inner, '0')", "body.1.inner.0"),
        ("L['args'][0].lm_head", "lm_head"),
        ("G['model'].fc", "model.fc"),
        ("G['__import_app_dot_nets'].model.fc", "model.fc"),
        ("L['self']", "aten.relu"),
        ("encoder.0", "encoder.0"),
    ],
)
def test_dynamos_expressions_become_module_paths(path, name):
    node = fx.Graph().call_function(torch.ops.aten.relu.default)
    node.meta["nn_module_stack"] = {"key": (path, nn.Module)}
    assert layer_of(node) == name


def test_a_global_module_counts_for_the_layer_that_calls_it():
    node = fx.Graph().call_function(torch.ops.aten.relu.default)
    node.meta["nn_module_stack"] = {"outer": ("L['self'].attention", nn.Module), "inner": ("G['rotate']", nn.Module)}
    assert layer_of(node) == "attention"


def gathers(*names):
    """A chain of equal nodes."""
    nodes = [helper.make_node("Gather", [f"t{at}", f"rows{at}"], [f"t{at + 1}"], name) for at, name in enumerate(names)]
    ends = [[helper.make_tensor_value_info(f"t{at}", TensorProto.INT64, [4, 8])] for at in (0, len(names))]
    ends[0] += [helper.make_tensor_value_info(f"rows{at}", TensorProto.INT64, [4]) for at in range(len(names))]
    return helper.make_model(helper.make_graph(nodes, "gathers", *ends))


def test_equal_layers_share_one_search_whatever_their_names(tmp_path):
    first = satura.compile(gathers("one", "two"), budget=0)
    assert "  layers:   one\n            two\n" in first.explain()
    assert "2 regions, 1 distinct" in first.explain()
    assert len(store.listing()) == 1

    second = satura.compile(gathers(HOSTILE, ""), budget=0)
    assert len(store.listing()) == 1
    assert '  layers:   */ "<b>\\n\\x1b[2J ü\n            Gather(t2)\n' in second.explain()
    second.save(tmp_path / "plan")
    loaded = satura.load(tmp_path / "plan")
    assert loaded.explain() == second.explain()
    assert "<b>" not in "".join(loaded.interface.summary.sources)
    np.testing.assert_array_equal(
        loaded(np.arange(32).reshape(4, 8), *np.array([[1, 2, 3, 0]] * 2))[:, 0], [16, 24, 0, 8]
    )


def test_the_nodes_of_an_onnx_function_are_named_under_its_caller():
    body = [helper.make_node("Exp", ["x"], ["e"], "exp"), helper.make_node("Neg", ["e"], ["y"])]
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("own", 1)]
    nodes = [helper.make_node("Block", ["x"], ["y"], "block", domain="own")]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [4])] for name in "xy"]
    function = helper.make_function("own", "Block", ["x"], ["y"], body, opsets)
    model = helper.make_model(helper.make_graph(nodes, "calls", *ends), opset_imports=opsets, functions=[function])
    assert "layers:   block/exp, block\n" in satura.compile(model, budget=0).explain()
