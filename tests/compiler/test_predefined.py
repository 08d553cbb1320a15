"""Predefined ops: where they match, that they compute their meaning there, and what a wrong one is told."""

import pickle
from dataclasses import replace
from itertools import islice
from random import Random

import ml_dtypes
import numpy as np
import pytest
import test_megakernel
import test_symbolic_programs
from extraction import LIMITS, assert_matches_reference, bound, random_program, random_term, run, trace

import satura
from satura import Tensor
from satura.compiler.predefined import RegisteredOp, _registered, calls_in
from satura.egraph.matching import calls
from satura.egraph.space import SearchSpace
from satura.errors import OpError
from satura.partition.regions import partition
from satura.runtime.cpu.executable import CpuExecutable
from satura.search.backends import generate_source
from satura.search.cache.keys import region_key
from satura.search.measured import predefined
from satura.search.measured.checker import INCUMBENT, BatchResult
from satura.search.measured.tuner import Tuner
from satura.search.modelled.evolution import ModelledSearch
from satura.search.outcome import outcome_of
from satura.search.problem import Problem
from satura.search.reports import TimingHistory
from satura.targets.device import described
from satura.targets.host import host

# Each traps if it is called outside its tile limits.
PRODUCT = """
void block(const float *a, int64_t a_i, const float *b, int64_t b_k, float *out, int64_t out_i,
           int64_t n_i, int64_t n_k, int64_t n_j) {
  if (n_i < 1 || n_i > 4 || n_j < 1 || n_j > 24) __builtin_trap();
  for (int64_t i = 0; i < n_i; i++)
    for (int64_t j = 0; j < n_j; j++) {
      out[i * out_i + j] = 0;
      for (int64_t k = 0; k < n_k; k++) out[i * out_i + j] += a[i * a_i + k] * b[k * b_k + j];
    }
}
"""
# It writes its result before it has read all of its operand, and it has a macro with the name of an argument.
CENTRE = """
#define arg0 n_j
void block(const float *x, int64_t x_i, float *out, int64_t out_i, int64_t n_i, int64_t n_j) {
  if (n_i > 3 || n_j > 200) __builtin_trap();
  for (int64_t i = 0; i < n_i; i++)
    for (int64_t j = 0; j < arg0; j++) {
      float sum = 0;
      for (int64_t k = 0; k < n_j; k++) sum += x[i * x_i + k];
      out[i * out_i + j] = x[i * x_i + j] - sum / n_j;
    }
}
"""
GATE = """
void block(const float *x, const float *y, float *out, int64_t n) {
  for (int64_t i = 0; i < n; i++) out[i] = __builtin_tanhf(x[i]) * y[i];
}
"""
NAME = 'a "product" */ \\'


def centred(x):
    return x - x.mean(-1, keepdim=True)


def gate(x, y):
    return x.tanh() * y


def register_all():
    ops = {
        "product": satura.register_op(NAME, "ik,kj->ij", lambda a, b: a @ b, PRODUCT, tile={"i": 4, "j": 24}, cycles=0),
        "centre": satura.register_op("centre", "ij->ij", centred, CENTRE, tile={"i": 3, "j": 200}, cycles=0),
        "gate": satura.register_op("gate", "i,i->i", gate, GATE, cycles=0),
    }
    for op in ops.values():
        op.unregister()
    return ops


@pytest.fixture
def offer():
    """Puts ops on offer. Checking them takes a worker each, and is left to one test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RegisteredOp, "check", lambda *_: None)
        ops = register_all()
    yield lambda *names: _registered.update({ops[x].op.name: ops[x] for x in names or ops})
    _registered.clear()


def arrays(*shapes, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


def matched(function, *inputs):
    regions, _ = partition(trace(function, *inputs)[0])
    return sorted(call.site.op.name for region in regions for call in calls_in(region.body))


W = arrays((33, 29))[0]
PROGRAMS = {
    "plain": (lambda x, y: x @ y, (9, 33), (33, 50)),
    "vector": (lambda x: x @ W, (33,)),
    "between": (lambda x, y: ((x * 2).relu() @ y.T + 1).tanh(), (2, 7, 33), (50, 33)),
    "batched": (lambda x, y: (x @ y).permute(2, 0, 1), (3, 9, 20), (3, 20, 26)),
    "padded": (lambda x: x.pad([(2, 1)]).flip(0) @ W, (9, 30)),
    "chain": (lambda x, y: gate(centred(x @ W), y), (11, 33), (29,)),
    "shared": (lambda x: (centred(x.T), centred(x.T).exp().sum(0)), (21, 13)),
    "attention": (lambda q, k, v: (q @ k.mT).softmax(-1) @ v, (2, 9, 16), (2, 30, 16), (2, 30, 8)),
    "narrow": (lambda x, y: (x @ y).astype(np.float16) @ W.astype(np.float16), (5, 7), (7, 33)),
}


def with_ops(random, used):
    """Draws a region's program from those that call every op that fits."""

    def pick(space):
        found = [call for x in _registered.values() for call in calls(x.op, x.pattern, space.roots)]
        space = SearchSpace(space.roots, LIMITS, found)
        forms = list(islice(space.forms([call.site.op for call in found]), 20))
        choices, term = random_term(space, random, [form for form in forms if form.ops] or forms)
        used.extend(choices.form.ops)
        return random_program(choices, term, random)

    return pick


def run_random_programs(name, seed):
    function, *shapes = PROGRAMS[name]
    (graph, inputs), used = trace(function, *arrays(*shapes, seed=seed)), []
    assert_matches_reference(graph, inputs, run(graph, inputs, with_ops(Random(f"{name} {seed}"), used)))
    assert used


@pytest.mark.parametrize("name", PROGRAMS)
def test_any_program_that_calls_ops_matches_the_reference(offer, name):
    offer()
    run_random_programs(name, 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 12))
@pytest.mark.parametrize("name", PROGRAMS)
def test_many_programs_that_call_ops_match_the_reference(offer, name, seed):
    offer()
    run_random_programs(name, seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_random_programs_call_ops_at_any_size(offer, seed):
    offer()
    random = Random(seed)
    graph, frozen = test_symbolic_programs.random_graph(random)
    executable = bound(graph, [None, None, *frozen], with_ops(random, []))
    test_symbolic_programs.assert_right_at_many_sizes(graph, frozen, executable, random)


@pytest.mark.parametrize("seed", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in range(1, 10))])
def test_a_task_that_calls_an_op_touches_no_more_than_it_says(offer, seed, monkeypatch):
    offer()
    function, *shapes = PROGRAMS["batched" if seed % 2 else "chain"]
    graph, inputs = trace(function, *arrays(*shapes))
    executable = bound(graph, inputs, with_ops(Random(seed), []))
    monkeypatch.setattr(test_megakernel, "drawn", lambda _: (graph, inputs, executable))
    test_megakernel.test_a_task_stays_within_its_footprint(seed)


def test_an_op_matches_its_meaning_and_nothing_like_it(offer):
    offer("centre", "gate")
    x, y, long = arrays((6, 10), (6, 10), (2, 201))
    assert matched(lambda x, y: y * x.tanh() + 1, x, y) == ["gate"]
    assert matched(lambda x: x - x.mean(0, keepdim=True), x) == ["centre"]
    assert matched(lambda x, y: y / x.tanh(), x, y) == []
    assert matched(lambda x: x - x.sum(1, keepdim=True) / 11, x) == []
    assert matched(lambda x, y: x - y.mean(1, keepdim=True), x, y) == []
    assert matched(lambda x: x.mean(1, keepdim=True) - x, x) == []
    assert matched(centred, x.astype(np.float64)) == []
    assert matched(centred, long) == []


def test_ops_that_fit_are_searched_alone_and_together(offer):
    offer()
    (region,), _ = partition(trace(lambda x, y: gate(x.rms_norm() @ W, y), *arrays((9, 33), (9, 29)))[0])
    found = calls_in(region.body)
    assert len(found) == 2  # The norm's sum of squares is a product too, but of no rows and no columns.
    assert sorted({len(form.ops) for form in ModelledSearch(region.body, host(), calls=found).moves}) == [0, 1, 2]


def test_the_memo_knows_which_ops_fit_a_region(offer):
    body = partition(trace(centred, *arrays((6, 10)))[0])[0][0].body

    def key(*names):
        offer(*names)
        return region_key(Problem(body, host(), 0, calls=calls_in(body)))

    assert key("gate") == region_key(Problem(body, host(), 0)) != key("centre")


def test_an_op_is_explained_runs_in_a_megakernel_and_is_saved(offer, tmp_path):
    offer("product")
    x, w = arrays((64, 96), (96, 96))
    fast = satura.compile(lambda x: (x @ w).cumsum(1) @ w, x, budget=0)
    expected = (x @ w).cumsum(1) @ w
    assert f"op {NAME!r}(" in fast.explain()
    assert np.allclose(fast(x), expected, atol=0.05)
    own = fast._component.executable
    for threads in (2, 3, 8):
        fused = CpuExecutable(replace(own.plan, megakernel=True), own.memory, threads)
        assert np.array_equal(fused.run([x.ctypes.data])[0], fast(x))
    fast.save(tmp_path / "plan")
    _registered.clear()
    assert np.array_equal(satura.load(tmp_path / "plan")(x), fast(x))


def test_one_plan_calls_an_op_at_every_size(offer):
    offer("product")
    x, y = arrays((40, 64), (64, 48))
    fast = satura.compile(lambda x, y: centred(x @ y), x, y, shapes=[("n", "k"), ("k", 48)], budget=0)
    assert f"op {NAME!r}" in fast.explain()
    for n, k in ((1, 1), (2, 7), (41, 130), (5, 64)):
        x, y = arrays((n, k), (k, 48))
        assert np.allclose(fast(x, y), x @ y - (x @ y).mean(1, keepdims=True), atol=1e-3)


def test_an_op_that_fails_only_at_a_regions_sizes_is_left_out_with_a_warning():
    (x,) = arrays(5000)
    with (
        satura.register_op("short", "i,i->i", gate, GATE.replace("i < n", "i < n && i < 300"), cycles=0),
        pytest.warns(RuntimeWarning, match="op 'short' gave a wrong answer"),
    ):
        fast = satura.compile(gate, x, x, budget=0)
    assert np.allclose(fast(x, x), np.tanh(x) * x, atol=1e-5)
    assert not _registered


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": GATE.replace("* y", "+ y")}, "gave a wrong answer when checked against its meaning at i = 19"),
        ({"source": GATE.replace("i < n", "i < n; i++")}, r"does not compile as void block\(const float \*in0"),
        ({"source": GATE.replace("int64_t n", "int n")}, "conflicting types"),
        ({"source": "void f() {}"}, "defines the function `block`"),
        ({"name": "two\nlines"}, "printable"),
        ({"signature": "i,i"}, "must be like"),
        ({"signature": "i,i->j"}, "no operand has"),
        ({"signature": "ij,ij->ij"}, "should then be one letter"),
        ({"meaning": lambda x: x}, "its meaning fails"),
        ({"meaning": lambda x, y: x.tanh()}, "read each operand"),
        ({"meaning": lambda x, y: (x * y).sum()}, "Tensor of shape"),
        ({"meaning": lambda x, y: x * y.flip()}, "does not walk"),
        ({"meaning": lambda x, y: x * y * Tensor.arange(len(x))}, "positions"),
        ({"meaning": lambda x, y: x * y * np.ones(len(x), np.float32)}, "closes over"),
        ({"dtypes": [np.float16, np.float16]}, "give float32"),
        ({"dtypes": [np.float32]}, "2 operands, but 1 dtypes"),
        ({"tile": {"k": 4}}, "not a letter"),
        ({"tile": {"i": 0}}, "positive"),
        ({"tile": {"i": range(16, 65, 16)}}, "ragged"),
        ({"cycles": -1}, "cycles"),
    ],
)
def test_a_wrong_op_is_refused_with_the_cause(changes, message):
    with pytest.raises(OpError, match=message):
        satura.register_op(**{"name": "gate", "signature": "i,i->i", "meaning": gate, "source": GATE} | changes)
    assert not _registered


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": PRODUCT, "tile": {"i": 5, "j": 24}}, "crashed"),
        ({"source": PRODUCT.replace("k * b_k", "k * n_j"), "tile": {"i": 4, "j": 24}}, "wrong answer"),
        ({"source": PRODUCT.replace("__builtin_trap();", "for (;;);")}, "ran out of time"),
        ({"source": PRODUCT.replace("j < n_j;", "j < 24;"), "tile": {"i": 4, "j": 24}}, "past a tensor's end"),
        ({"source": "void block();"}, "undefined symbol"),
        ({"meaning": lambda a, b: a @ b * (len(a) / 19)}, "wrong answer|is another"),
    ],
)
def test_an_op_that_misbehaves_takes_nothing_with_it(changes, message, monkeypatch):
    monkeypatch.setattr(predefined, "_HANG_SECONDS", 1.0)
    usual = {"name": "product", "signature": "ik,kj->ij", "meaning": lambda a, b: a @ b, "source": PRODUCT}
    with pytest.raises(OpError, match=message):
        satura.register_op(**usual | {"tile": None if "source" in changes else {"i": 4, "j": 24}} | changes)


@pytest.mark.slow
def test_right_ops_pass_their_checks():
    assert len(register_all()) == 3


@pytest.mark.slow
def test_a_symbolic_length_is_held_to_the_tile_limits_and_is_passed_to_the_meaning(offer):
    offer("centre")
    (x,) = arrays((400, 150))
    assert "op 'centre'" not in satura.compile(centred, x, shapes=[("n", "k")], budget=0).explain()
    with satura.register_op("centre", "ij->ij", centred, CENTRE.replace(" || n_j > 200", ""), tile={"i": 3}, cycles=0):
        fast = satura.compile(centred, x, shapes=[("n", "k")], budget=0)
    assert "op 'centre'" in fast.explain()
    for (x,) in map(arrays, ((1, 1), (7, 333))):
        assert np.allclose(fast(x), x - x.mean(1, keepdims=True), atol=1e-5)


@pytest.mark.slow
def test_sources_that_cannot_share_a_file_are_refused():
    source = "static void helper(void) {}" + GATE
    with satura.register_op("first", "i,i->i", gate, source), pytest.raises(OpError, match="beside op 'first'"):
        satura.register_op("second", "i,i->i", gate, source)


def test_generated_code_is_timed_however_cheap_an_op_claims_to_be(offer):
    offer("gate")
    (region,), _ = partition(trace(lambda x, y: gate(x.sin(), y), *arrays((256, 256), (256, 256)))[0])
    device = replace(host(), rates=described("cpu").rates)  # With a slower L3, memory would hide what the op saves.
    problem = Problem(region.body, device, 0, calls=calls_in(region.body))
    search = ModelledSearch(region.body, device, calls=problem.calls)
    best = search.run()
    assert best.choices.form.ops
    tuner = Tuner(
        problem, search, outcome_of(search, best, generate_source(best.program, 3, host()), TimingHistory()), set()
    )

    def run_batches(batches):
        (batch,) = pickle.loads(pickle.dumps(batches))  # as for a cluster
        assert batch.problem == problem
        number, plain = next(x for x in enumerate(batch.candidates) if GATE not in x[1].source.text)
        return [BatchResult({INCUMBENT: 2.0, number: 1.0}, winner=(number, plain))]

    tuner.step(run_batches, 1, 10)
    assert tuner.outcome.report.algebra == ()


@pytest.mark.slow
def test_an_op_takes_narrow_weights_as_they_are_stored():
    source = """
    void block(const float *x, const uint16_t *w, int64_t w_j, float *out, int64_t n_k, int64_t n_j) {
      for (int64_t j = 0; j < n_j; j++) {
        vf32 sum = splat_f32(0);
        for (int64_t k = 0; k < n_k; k += LANES) sum = fma_f32(load_f32(x + k), load_bf16(w + j * w_j + k), sum);
        out[j] = fold_add_f32(sum)[0];
      }
    }
    """
    (x,), w = arrays((3, 64)), arrays((64, 70))[0].astype(ml_dtypes.bfloat16)
    options = {"tile": {"k": range(16, 4097, 16)}, "dtypes": [np.float32, ml_dtypes.bfloat16], "cycles": 0}
    with satura.register_op("dot", "k,jk->j", lambda x, w: w.astype(np.float32) @ x, source, **options):
        fast = satura.compile(lambda x: x @ w, x, budget=0)
        assert matched(lambda x: x @ w[:60], x[:, :60].copy()) == []
        assert matched(lambda x: x @ w.astype(np.float32), x) == []
    assert "op 'dot'" in fast.explain()
    assert np.allclose(fast(x), x @ w.astype(np.float32), atol=1e-4)


@pytest.mark.slow
def test_an_op_serves_a_pytorch_model(offer):
    torch = pytest.importorskip("torch")
    offer()
    model, x = torch.nn.Sequential(torch.nn.Linear(48, 80), torch.nn.GELU()).eval(), torch.randn(3, 20, 48)
    fast = satura.compile(model, x, budget=0)
    assert f"op {NAME!r}(" in fast.explain()
    torch.testing.assert_close(fast(x), model(x).detach(), atol=1e-4, rtol=1e-4)
