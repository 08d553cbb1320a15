"""Lowers functional ATen graphs to graphs of primitives, for `torch/` and `llm/`. The entry is `partition.py`.
To support an op, add a rule to one of the `*_rules.py` files, as `table.py` describes.
"""
