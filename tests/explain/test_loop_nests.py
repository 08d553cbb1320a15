"""How `explain()` prints the lines of a loop nest."""

import numpy as np

import satura


def test_only_reads_that_would_look_alike_have_their_addresses():
    x, y = np.ones((30, 64), np.float32), np.ones((30, 62), np.float32)
    text = satura.compile(lambda x, y: (x[:, 2:] - x[:, :-2]) * y, x, y, budget=0).explain()
    assert "(arg0[64*i + j + 2] - arg0[64*i + j]) * arg1[i,j]" in text
