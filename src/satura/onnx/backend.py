"""ONNX's standard `Backend` interface around `CompiledModel`, for users and for ONNX's own test runner."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx
from onnx.backend import base

from satura.compiler import arrays
from satura.onnx.compiled import CompiledModel
from satura.options import Options


class _Prepared(base.BackendRep):
    def __init__(self, model: CompiledModel) -> None:
        self.model = model
        self._outputs: Callable[..., tuple[Any, ...]] = base.namedtupledict("Outputs", model.output_names)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """`inputs` is a list, a dict by name, or one array. The results can be indexed by position or by name."""
        given = inputs if isinstance(inputs, list | tuple) else [inputs]
        return self._outputs(*self.model.run(given, {}))


class Backend(base.Backend):
    """ONNX's interface for runtimes. Keyword arguments are the options of `satura.compile`."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> _Prepared:
        # ONNX's test runner passes its tolerances along with the options.
        options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
        return _Prepared(CompiledModel(model, (), Options.parse({"device": _device(device)} | options)))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        helper, names = onnx.helper, [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = helper.make_graph([node], "node", [], outputs)
        for position, (name, x) in enumerate(given.items()):
            dtype = arrays.to_numpy(x, position).dtype.newbyteorder("=")
            graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None))
        opset = helper.make_opsetid(node.domain, options.pop("opset_version", onnx.defs.onnx_opset_version()))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device, **options).run(given)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _device(device) == "cpu"


def _device(name: str) -> str:
    return name.lower().removesuffix(":0")
