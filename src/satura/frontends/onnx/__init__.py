"""ONNX graphs, lowered through the composite ops."""
