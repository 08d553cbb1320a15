"""What each format of weights does to a model's perplexity on a text.

    python bench/perplexity.py TEXT [--model NAME] [--formats f32 bf16 int8 int4] [--tokens 4096]

The text is cut into windows. Each starts from its first token alone, and the compiled decode step scores the rest.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from satura.llm.decoder import Decoder
from satura.llm.loading import Model

WINDOW = 512


def scores(decoder, tokens):
    """For each token but the first of a window: its log-probability, and the token that the model finds likeliest."""
    for start in range(0, len(tokens) - 1, WINDOW):
        first, *rest = tokens[start : start + WINDOW]
        for at, token in enumerate(rest):
            logits = decoder.advance(rest[at - 1]) if at else decoder.start([first], WINDOW)
            yield log_softmax(logits.astype(np.float64))[token], logits.argmax()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", default=["f32", "bf16", "int8", "int4"])
    parser.add_argument("--tokens", type=int, default=4096)
    given = parser.parse_args()

    first = None
    print(f"| weights | perplexity | change | likeliest token as in {given.formats[0]} |\n" + "| --- " * 4 + "|")
    for format in given.formats:
        model = Model(given.model, format)
        tokens = model.language.encode(given.text.read_text(encoding="utf-8-sig"))[: given.tokens]
        chances, likeliest = np.array([*scores(Decoder(model.compiled(1, WINDOW), model.language), tokens)]).T
        perplexity = np.exp(-chances.mean())
        first = first or (perplexity, likeliest)
        change, same = perplexity / first[0] - 1, (likeliest == first[1]).mean()
        print(f"| {format} | {perplexity:.3f} | {change:+.2%} | {same:.1%} |", flush=True)
    print(f"\n{len(chances)} tokens scored")


if __name__ == "__main__":
    main()
