"""The front ends. Each turns one kind of program (a `Tensor` function, ATen, ONNX or a jaxpr) into a graph of
primitives, by the ops of `composite/`. `component/`, `torch/`, `onnx/`, `jax/` and `llm/` call them.
"""
