"""What a profile puts back after each call."""

import random
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from satura.profiling.state import State

STEPS = 0
TABLE = np.zeros(3)


@dataclass(slots=True)
class Cursor:
    position: int
    seen: deque


def test_containers_closures_and_globals_are_put_back():
    total, cursor, options = 0, Cursor(0, deque([1])), {"names": {"a"}, "gap": np.array([np.nan])}

    def step(options):
        global STEPS
        nonlocal total
        STEPS, total, TABLE[1], cursor.position = 1, 1, 1, 1
        cursor.seen.append(2)
        options["names"].add("b")
        options["gap"][0] = options["new"] = 1

    state = State(step, options)
    for restore in (state.restore_all, state.restore):
        step(options)
        restore()
        assert (STEPS, total, TABLE.tolist(), cursor) == (0, 0, [0, 0, 0], Cursor(0, deque([1])))
        assert (list(options), options["names"]) == (["names", "gap"], {"a"})
        assert np.isnan(options["gap"][0])


def test_every_generator_draws_what_it_would_have():
    own = np.random.default_rng(0), torch.Generator(), random.Random(0)

    def draw():
        shared = random.random(), np.random.rand(), torch.rand(1).item()  # noqa: NPY002
        return *shared, own[0].random(), torch.rand(1, generator=own[1]).item(), own[2].random()

    state, first = State(draw), draw()
    state.restore_all()
    assert draw() == first


def test_a_training_step_is_undone():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(8, 4)
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    model[0].weight.grad = held = torch.ones(4, 4)

    def step():
        model(x).square().sum().backward()
        optimiser.step()

    before, state = {name: x.clone() for name, x in model.state_dict().items()}, State(step)
    step()
    state.restore_all()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [x.grad for x in model.parameters()][1:] == [None] * 3
    assert model[0].weight.grad is held
    assert held.eq(1).all()
    assert not optimiser.state


def test_only_a_tensor_that_changed_is_written():
    whole, still = torch.arange(12.0).reshape(3, 4), torch.full((2,), torch.nan)
    column, turned, sparse = whole[:, 1], torch.eye(2, 3), torch.eye(2).to_sparse()
    state = State(column, turned, sparse, still, torch.empty(0), torch.empty(2, device="meta"))
    column.zero_(), turned.t_(), sparse.mul_(2)
    state.restore_all()
    assert whole.flatten().tolist() == list(range(12))
    assert turned.equal(torch.eye(2, 3))
    assert sparse.to_dense().equal(torch.eye(2))
    assert still._version == 0
