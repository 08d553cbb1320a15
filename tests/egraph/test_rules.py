"""A property test for each rule: on random sizes, the programs that need it match the reference."""

import math
import re
from dataclasses import replace
from importlib import resources
from random import Random

import numpy as np
import pytest
from extraction import LIMITS, assert_matches_reference, random_program, random_term, run, trace
from test_predefined import centred, offer  # noqa: F401

from satura import Tensor
from satura.compiler.predefined import calls_in
from satura.egraph.choices import Choices
from satura.egraph.extract import DeadEndError, extract
from satura.egraph.saturate import Limits, StopReason, rule_names, saturate
from satura.egraph.space import SearchSpace
from satura.partition.naming import name_axes
from satura.partition.regions import partition


def masked_softmax(x, y, z):
    """Row 0 is all masked, and so is the start of every other row. The logits are far too large for a plain exp."""
    rows, columns = Tensor.arange(x.shape[0])[:, None], Tensor.arange(x.shape[1])[None, :]
    return (x * 300).masked_fill((rows == 0) | (columns < 7), -math.inf)


def weighted(x, y, z):
    return masked_softmax(x, y, z).softmax(-1) @ y


def recurrent(x, y, z):
    states = [x[:, 0]]
    for step in range(1, x.shape[1]):
        states.append(y[step, 0].tanh() * states[-1] + x[:, step])
    return Tensor.stack(states, 1)


LOSSY = replace(LIMITS, lossy=True)
# Each takes x[i, j], y[j, k] and z[k, l].
PROGRAMS = {
    "scaled": lambda x, y, z: (x * x.max(-1, keepdim=True)).sum(-1),
    "divided": lambda x, y, z: (x / (x.max(-1, keepdim=True).abs() + 1)).sum(-1),
    "normed": lambda x, y, z: x.rms_norm(y[:, 0]) @ y,
    "blanked": lambda x, y, z: (x[:, :1] > 0).where(0, x) @ y,
    "chain": lambda x, y, z: (x[:, :3] @ y[:3]) @ z[:, :2],
    "weighted": weighted,
    "narrow": lambda x, y, z: masked_softmax(x / 100, y, z).softmax(-1).astype(np.float16) @ y.astype(np.float16),
    "distances": lambda x, y, z: ((x[:, :, None] - y[None]) ** 2).sum(1),
    "logsumexp": lambda x, y, z: masked_softmax(x, y, z).logsumexp(-1),
    "layer": lambda x, y, z: (x[:, :1] > 0).where((x @ y).tanh(), 1),
    "scanned": lambda x, y, z: x.tanh().cumsum(-1),
    "spread": lambda x, y, z: (x + 100).var(-1),
    "located": lambda x, y, z: (x @ y).round().argmax(-1),
    "recurrent": recurrent,
    "scattered": lambda x, y, z: x.scatter_add(1, np.zeros(x.shape, np.int64), x.tanh()),
}
ALGEBRA = {
    "commute": "scaled",
    "reciprocal": "divided",
    "associate": "normed",
    "hoist": "normed",
    "hoist-mask": "blanked",
    "exchange": "chain",
    "recentre": "weighted",
    "rescale": "weighted",
    "round-early": "narrow",
    "telescope": "weighted",
    "finish": "logsumexp",
    "deviate": "spread",
    "locate": "located",
    "expand-square": "distances",
}
LOOPS = dict.fromkeys(["inline", "stage", "fuse", "lift", "whole", "fold", "tile", "tile-fold"], "layer")
LOOPS |= dict.fromkeys(["apply0", "apply1", "apply2", "apply3"], "layer")
LOOPS |= {"scan": "scanned", "update": "scattered", "carry": "weighted", "stream": "weighted"}
LOOPS |= {"stream-leader": "logsumexp", "split": "weighted", "split-scan": "scanned", "recur": "recurrent"}
CALLS = {"call": "layer"}  # These apply only where a predefined op fits.
STAGES = ["window", "halo", "roll"]  # and these where a region has stages, which test_stages.py tests


def example(name, random):
    i, j, k, n = (random.randint(9, 37) for _ in range(4))
    numbers = np.random.default_rng(random.getrandbits(32))
    return trace(PROGRAMS[name], *(numbers.standard_normal(shape, np.float32) for shape in ((i, j), (j, k), (k, n))))


def without(space, rule):
    return SearchSpace(space.roots, replace(LOSSY, without=frozenset([rule])))


def test_every_rule_has_a_property_test():
    """The names come from the files, so that a rule counts even if only some regions load it."""
    files = [x for x in resources.files("satura.egraph").joinpath("rules").iterdir() if x.name.endswith(".egg")]
    text = re.sub(r";.*", "", "\n".join(x.read_text(encoding="utf-8") for x in files))
    assert sorted(re.findall(r':name\s+"([^"]+)"', text)) == sorted([*ALGEBRA, *LOOPS, *CALLS, *STAGES])
    assert sorted(rule_names()) == sorted([*ALGEBRA, *LOOPS, *CALLS, *STAGES])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rule", ALGEBRA)
def test_forms_that_need_a_rule_match_the_reference(rule, seed):
    random = Random(f"{rule} {seed}")
    graph, inputs = example(ALGEBRA[rule], random)
    needing = []

    def pick(space):
        space = SearchSpace(space.roots, LOSSY)
        others = {form.roots for form in without(space, rule).forms()}
        forms = [form for form in space.forms() if form.roots not in others]
        needing.extend(forms)
        return random_program(*random_term(space, random, forms), random)

    assert_matches_reference(graph, inputs, run(graph, inputs, pick))
    assert needing


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("rule", LOOPS)
def test_terms_that_need_a_rule_match_the_reference(rule, seed):
    random = Random(f"{rule} {seed}")
    graph, inputs = example(LOOPS[rule], random)
    needing = []

    def needs(rest, choices, term):
        """Whether the same choices give another term, or none, in the e-graph that lacks the rule."""
        form = next(form for form in rest.forms() if form.roots == choices.form.roots)
        try:
            return extract(rest, replace(choices, form=form)) != term
        except DeadEndError:
            return True

    def pick(space):
        rest = without(space, rule)
        for _ in range(200):
            choices, term = random_term(space, random)
            if needs(rest, choices, term):
                needing.append(term)
                break
        return random_program(choices, term, random)

    assert_matches_reference(graph, inputs, run(graph, inputs, pick))
    assert needing


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rule", CALLS)
def test_terms_that_call_an_op_need_a_rule_and_match_the_reference(offer, rule, seed):  # noqa: F811
    offer("product")
    random = Random(f"{rule} {seed}")
    graph, inputs = example(CALLS[rule], random)
    (region,), _ = partition(graph)
    calls = calls_in(region.body)
    ops = [call.site.op for call in calls]
    space, rest = (
        SearchSpace(name_axes(region.body), replace(LIMITS, without=frozenset(x)), calls) for x in ([], [rule])
    )
    choices, term = random_term(space, random, [form for form in space.forms(ops) if form.ops])
    assert rule in term.rules
    assert_matches_reference(graph, inputs, run(graph, inputs, lambda _: random_program(choices, term, random)))
    form = next(form for form in rest.forms(ops) if form.ops)
    with pytest.raises(DeadEndError):
        extract(rest, Choices(form))


def test_no_loop_around_a_call_may_cut_an_axis_that_its_op_reduces(offer):  # noqa: F811
    offer("centre")
    (region,), _ = partition(trace(lambda x: centred(x).tanh(), np.ones((9, 20), np.float32))[0])
    calls = calls_in(region.body)
    egraph = saturate(name_axes(region.body), LIMITS, calls)
    steps = {nest: (outer, egraph.bands[band]) for (outer, band), nest in egraph.tables["Inside"]}

    def opened(nest):
        return {*steps[nest][1], *opened(steps[nest][0])} if nest in steps else set()

    around_calls = {axis for (nest, _), _ in egraph.tables["Call"] for axis in opened(nest)}
    assert {axis.size for nest in steps for axis in opened(nest)} == {9, 20}
    assert {axis.size for axis in around_calls} == {9}


def space_of(function, *shapes, limits=LIMITS):
    graph, _ = trace(function, *(np.ones(shape, np.float32) for shape in shapes))
    (region,) = partition(graph)[0]
    return SearchSpace(name_axes(region.body), limits)


def test_pointwise_arithmetic_is_never_regrouped():
    space = space_of(lambda a, b, c: (a * b) * c / b + (a - b).exp() + a * 0, (5, 7), (5, 1), (7,))
    assert len(list(space.forms())) == 1


def test_a_long_product_stops_at_the_node_limit_and_says_so():
    def product(x, scales):
        return math.prod((scales[n, :, None] for n in range(14)), start=x).sum(-1)

    growth = space_of(product, (5, 7), (14, 5), limits=Limits(value_nodes=500, depth=1)).saturation
    assert growth.algebra is StopReason.NODES
