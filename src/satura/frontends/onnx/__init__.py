"""The ONNX front end: a model and its inputs' shapes in, a graph out. `satura.onnx` calls it.

`model.py` reads the file, `lowering.py` applies the `*_rules.py`, and `symbolic_dims.py` keeps sizes open.
"""
