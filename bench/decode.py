"""A language model's speed, in turns with llama.cpp on the same model and cores, beside the memory bandwidth.

    python bench/decode.py --llama FOLDER [--model NAME] [--formats bf16 int8 int4] [--tables short long batch]

FOLDER has llama-bench and llama-quantize, built for this processor. The model must be of the Llama architecture.
Satura's time includes choosing each token, and llama.cpp's does not. A shared machine drifts, so each ratio is taken
within a round, and the tables give the medians.
"""

import argparse
import time
from dataclasses import replace
from functools import partial
from statistics import median

import llama_cpp
import numpy as np
from shares import Shares

from satura.llm.compiled import Task
from satura.llm.decoder import Decoder
from satura.llm.loading import Model
from satura.llm.sampling import Sampler
from satura.runtime.cpu import roofs
from satura.runtime.memory import aligned
from satura.search.measured.timing import median_time, time_calls, time_in_turns
from satura.targets.host import host

TOKENS, PROMPT, ROWS = 64, 1536, 8
PEERS = {"f32": "F32", "bf16": "F16", "int8": "Q8_0", "int4": "Q4_0"}


class WithBarriers:
    """A model with the same kernels and weights, and a barrier after each kernel."""

    def __init__(self, model):
        self.model = model

    def __getattr__(self, name):
        return getattr(self.model, name)

    def phase(self, task):
        phase = self.model.phase(task)
        return replace(phase, plan=replace(phase.plan, megakernel=False))


def bytes_in_a_step(model):
    """Those of the weights, less the tables of which a step reads one row."""
    table = model.weights(Task("step", model.cache)).table
    parts = {part for x in table.values() for part in x.parts if not (x.rows and x.parts[0].shape[-1] == 1)}
    return sum(part.end - part.start for part in parts)


def satura_rates(decoder, length, rows=1):
    """Tokens a second: of reading new prompts, and of decoding after them."""
    prompts = np.random.default_rng().integers(decoder.model.language.vocabulary, size=(rows, length)).tolist()
    decoder.prepare(length, length + TOKENS, rows)
    choose, start = Sampler(), time.perf_counter()
    logits = [decoder.start(prompt, row)[0] for row, prompt in enumerate(prompts)]
    middle = time.perf_counter()
    for _ in range(TOKENS):
        logits = decoder.advance_all(list(map(choose, logits)))
    return rows * length / (middle - start), rows * TOKENS / (time.perf_counter() - middle)


def gain(decoder, rival):
    """How many times faster `decoder` is. The two take turns at each token."""
    for each in (decoder, rival):
        each.prepare(1, 1 + TOKENS)
        each.start([1])
    steps = [partial(median_time, partial(each.advance, 1), 0) for each in (decoder, rival)]
    ours, theirs = time_in_turns(steps, TOKENS // 4)
    return theirs / ours


def share_in_turns(decoder, size):
    """Of the fastest probe's bandwidth, when each probe and the decoder take turns, with their best of five calls."""
    cores, choose = host().cores, Sampler()
    block = aligned((piece := size // cores // 4096 * 4096) * cores)
    block[...] = 1
    arrays = block, np.array([piece, 1], np.int64), np.zeros((cores, host().lanes), np.int32)
    probes = [partial(roofs.least_seconds, f"read_{n}_{ahead}", cores, *arrays) for n, ahead in roofs.READERS]
    decoder.prepare(1, 1 + TOKENS)
    logits = decoder.start([1])[0]
    ours, *theirs = time_in_turns([lambda: min(time_calls(lambda: decoder.advance(choose(logits)), 0, 5)), *probes], 5)
    return min(theirs) / ours


def compared(ours, theirs):
    ratios = ours / theirs
    return f"{median(ours):.0f} | {median(theirs):.0f} | {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def short(given, decoder, peer):
    """weights | MB | tokens/s | llama.cpp | speed-up | of bandwidth | of its peak | GB/s | over barriers"""
    size, apart, rounds = bytes_in_a_step(decoder.model), Decoder(WithBarriers(decoder.model)), []
    for _ in range(given.rounds):
        peak, ours, theirs = (
            roofs.bytes_per_second(size),
            satura_rates(decoder, 1)[1],
            llama_cpp.rate(given, peer, tokens=TOKENS),
        )
        rounds.append((ours, theirs, peak, share_in_turns(decoder, size), gain(decoder, apart)))
    ours, theirs, peaks, shares, gains = np.array(rounds).T
    cells = [given.shares.text(decoder.model.format, median(x)) for x in (shares, ours * size / peaks)]
    cells += [f"{median(peaks) / 1e9:.0f}", f"{median(gains):.2f}x"]
    return " | ".join([f"{size / 1e6:.0f}", compared(ours, theirs), *cells])


def long(given, decoder, peer):
    """weights | prompt, tokens/s | llama.cpp | speed-up | then, tokens/s | llama.cpp | speed-up"""
    rate = partial(llama_cpp.rate, given, peer)
    # After a long prompt it decodes far faster without its flash attention.
    rates = partial(rate, prompt=PROMPT), partial(rate, tokens=TOKENS, depth=PROMPT, flash=0)
    rounds = np.array([[*satura_rates(decoder, PROMPT), *(rate() for rate in rates)] for _ in range(given.rounds)])
    return f"{compared(*rounds.T[::2])} | {compared(*rounds.T[1::2])}"


def batch(given, decoder, _):
    """weights | eight, tokens/s | one | speed-up"""
    rounds = [[satura_rates(decoder, 16, rows)[1] for rows in (ROWS, 1)] for _ in range(given.rounds)]
    return compared(*np.array(rounds).T)


def main():
    tables = {table.__name__: table for table in (short, long, batch)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    llama_cpp.add_arguments(parser, required=True)
    parser.add_argument("--formats", nargs="+", choices=PEERS, default=["bf16", "int8", "int4"])
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--budget", type=float, help="seconds of measured search, if the model is not compiled yet")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    given.shares = Shares()

    decoders = {format: Decoder(Model(given.model, format, budget=given.budget)) for format in given.formats}
    for decoder in decoders.values():
        decoder.prepare(1, 1, ROWS if "batch" in given.tables else 1)
    print(f"{given.model} on {host().cores} cores of {host().name}")
    for table in map(tables.get, given.tables):
        print(f"\n| {table.__doc__} |\n{'| --- ' * (table.__doc__.count('|') + 1)}|")
        for format, decoder in decoders.items():
            print(f"| {format} | {table(given, decoder, PEERS[format])} |", flush=True)
    given.shares.check()


if __name__ == "__main__":
    main()
