"""Lowering rules for the ops that ONNX Runtime defines, and that its optimiser, its quantiser, Optimum and Olive write.

ONNX has no schema for them, so each rule states its own defaults. Most are in the domain `com.microsoft`.
"""

from satura.frontends.onnx.contrib import attention_rules, fused_rules, quantised_rules  # noqa: F401 (they fill RULES)
