"""ATen graphs to primitives. Only this folder and the top-level adapters import PyTorch."""
