"""The ways in from PyTorch: the `torch.compile` back end, and `satura.compile` of a module. Each gets an ATen graph,
has `frontends/torch` lower it, and runs the compiled pieces on PyTorch's tensors.
"""
