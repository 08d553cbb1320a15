"""The CPU's cost model: cycles of blocks for `schedule/cpu`, and seconds of whole kernels for the search."""
