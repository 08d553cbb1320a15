"""Makes a large sample of an OpInfo entry from one of its own small ones, for `speeds.py`.

Sizes that are equal in a sample often have to stay so. So a set of sizes is chosen, and each is multiplied wherever it
occurs. Eager PyTorch says whether the result is still a valid sample.
"""

import math
import time
from contextlib import suppress
from itertools import islice

import torch
from torch.testing._internal.opinfo.core import SampleInput
from torch.utils._pytree import tree_leaves

ELEMENTS = 10**6
SLOWEST = 0.5  # CPU seconds of an eager call
SAMPLES, TRIED = 40, 4  # how many are drawn, and how many of the largest of those are tried


def tensors_in(*values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def is_shape(x):
    return isinstance(x, list | tuple) and all(type(size) is int for size in x)


def grown(x, sizes, factor, shapes):
    """With `shapes`, lists of integers are taken for shapes. A size in a tuple stands for a plain integer."""
    if isinstance(x, torch.Tensor):
        repeats = [factor if size in sizes else 1 for size in x.shape]
        large = x.detach().repeat(repeats) if x.ndim else x
        # Floats are drawn anew from the range that they had. Integers may be indices, so they are only repeated.
        if x.is_floating_point() and large.numel() > x.numel() and x.isfinite().all():
            low, high = x.min().item(), x.max().item()
            large.uniform_(low, high)
            if large.numel() <= 4 * ELEMENTS:  # They are to differ, since PyTorch leaves the order of ties open.
                evenly = torch.linspace(low, high, large.numel() + 2, dtype=torch.float64)[1:-1]
                large.copy_(evenly[torch.randperm(large.numel())].reshape(large.shape))
            if x.shape[-1] > 2 and (x.diff() >= 0).all():  # It may be searched.
                return large.sort().values
        return large
    if type(x) is int and shapes and (x,) in sizes:
        return x * factor
    if is_shape(x):
        return type(x)(size * factor if shapes and size in sizes else size for size in x)
    return type(x)(grown(each, sizes, factor, shapes) for each in x) if isinstance(x, list | tuple) else x


def elements(entry, sample):
    """Those of its largest tensor, or infinitely many if it takes too long."""
    start = time.process_time()
    results = entry.op(sample.input, *sample.args, **sample.kwargs)
    largest = max(x.numel() for x in tensors_in(sample.input, sample.args, sample.kwargs, results))
    return largest if time.process_time() - start < SLOWEST else math.inf


def enlarged_along(entry, sample, sizes, shapes):
    def at(factor):
        input_, *args = (grown(x, sizes, factor, shapes) for x in (sample.input, *sample.args))
        kwargs = {name: grown(x, sizes, factor, shapes) for name, x in sample.kwargs.items()}
        return SampleInput(input_, args=tuple(args), kwargs=kwargs)

    # The elements grow as some power of the factor. It is found on the way, in steps that no call can take long over.
    factor, before, count = 2, (1, elements(entry, at(1))), elements(entry, large := at(2))
    while before[1] < count < ELEMENTS / 2:
        power = math.log(count / before[1], factor / before[0])
        before = factor, count
        factor = max(factor + 1, round(factor * min(ELEMENTS / count, 16) ** (1 / max(power, 1))))
        count = elements(entry, large := at(factor))
    return large if ELEMENTS / 2 <= count <= 4 * ELEMENTS else None


def enlarged(entry, dtype):
    """None if there is no way."""

    def rank(sample):
        sizes = [x.numel() for x in tensors_in(sample.input, sample.args)]
        return all(sizes), sum(sizes) or sum(x for x in tree_leaves((sample.input, sample.args)) if type(x) is int)

    samples = sorted(islice(entry.sample_inputs("cpu", dtype), SAMPLES), key=rank, reverse=True)
    for sample in samples[:TRIED]:
        own = [x.shape for x in tensors_in(sample.input)] or [x for x in (sample.input, *sample.args) if is_shape(x)]
        first = [size for shape in own for size in shape if size > 1]
        every = {size for x in tensors_in(sample.input, sample.args) for size in x.shape if size > 1}
        # An op that takes no tensor, as `arange`, has its sizes in plain integers.
        plain = [] if every else [(x,) for x in (sample.input, *sample.args) if type(x) is int and x > 1]
        for sizes in dict.fromkeys(map(frozenset, (first or plain, every, first[:1], first[-1:]))):
            for shapes in (False, True):
                with suppress(Exception):
                    if large := enlarged_along(entry, sample, sizes, shapes):
                        return large
    return None
