"""The examples in the docs run."""

import re
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/flash-attention.md"  # Its blocks are one program, which asserts what the text says.


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


EXAMPLES = {
    f"{page.name}-{number}": code for page in PAGES if page != TUTORIAL for number, code in enumerate(blocks(page))
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_escapes_under_another_label(page):
    openings = re.findall(r"^.*```.*", page.read_text(encoding="utf-8"), re.MULTILINE)[::2]
    assert set(openings) <= {"```python", "```sh", "```text"}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_computes_its_result(name):
    names = {}
    exec(EXAMPLES[name], names)
    assert np.isfinite(np.asarray(names["y"])).all()


def test_the_tutorial_ends_in_a_streaming_loop(capsys):
    exec("\n".join(blocks(TUTORIAL)), {})
    printed = capsys.readouterr().out
    assert "stream " in printed
    assert "decay" in printed
