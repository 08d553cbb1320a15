"""What each format of weights does to a model's perplexity on a text.

    python bench/perplexity.py TEXT [--model NAME] [--formats f32 bf16 int8 int4] [--tokens 4096] [--llama FOLDER]

The text is cut into windows. Each starts from its first token alone, and the compiled decode step scores the rest.
A format in capitals, such as Q4_K_M, is the file that llama-quantize in FOLDER makes, scored in the same way.
"""

import argparse
from pathlib import Path

import llama_cpp
import numpy as np
from scipy.special import log_softmax

from satura.llm.compiled import Task
from satura.llm.decoder import Decoder
from satura.llm.loading import Model

WINDOW = 512


def scores(decoder, tokens):
    """For each token but the first of a window: its log-probability, and the token that the model finds likeliest."""
    decoder.prepare(1, WINDOW)
    for start in range(0, len(tokens) - 1, WINDOW):
        first, *rest = tokens[start : start + WINDOW]
        for at, token in enumerate(rest):
            logits = decoder.advance(rest[at - 1]) if at else decoder.start([first])[0]
            yield log_softmax(logits.astype(np.float64))[token], logits.argmax()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path)
    llama_cpp.add_arguments(parser, required=False)
    parser.add_argument("--formats", nargs="+", default=["f32", "bf16", "int8", "int4"])
    parser.add_argument("--tokens", type=int, default=4096)
    given = parser.parse_args()

    first, text = None, given.text.read_text(encoding="utf-8-sig")
    tokens = Model(given.model).language.encode(text)[: given.tokens]
    print(f"| weights | MB | perplexity | change | likeliest token as in {given.formats[0]} |\n" + "| --- " * 5 + "|")
    for format in given.formats:
        model = Model(
            *(str(llama_cpp.converted(given, format)), None) if format.isupper() else (given.model, format), budget=0
        )
        chances, likeliest = np.array([*scores(Decoder(model), tokens)]).T
        perplexity = np.exp(-chances.mean())
        first = first or (perplexity, likeliest)
        change, same = perplexity / first[0] - 1, (likeliest == first[1]).mean()
        size = model.weights(Task("step", model.cache)).data.size
        print(f"| {format} | {size / 1e6:.0f} | {perplexity:.3f} | {change:+.2%} | {same:.1%} |", flush=True)
    print(f"\n{len(chances)} tokens scored")


if __name__ == "__main__":
    main()
