"""Write an ONNX graph an operator at a time."""

from typing import Any, NamedTuple

import numpy as np

Value = str  # the name of a tensor in the graph
_OPSET = 20  # the first with a Gelu operator.
_IR_VERSION = 9
_FEWEST_WEIGHTS = 4096  # A smaller constant may be a shape or an index, which a runtime needs as it reads the graph.


class Node(NamedTuple):
    operator: str
    inputs: list[Value]  # "" for one that is left out
    outputs: list[Value]
    attributes: dict[str, Any]


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._inputs: dict[Value, tuple[int, ...]] = {}
        self.outputs: dict[Value, tuple[int, ...]] = {}
        self.constants: dict[Value, np.ndarray] = {}

    def input(self, name: str, shape: tuple[int, ...]) -> Value:
        self._inputs[name] = shape
        return name

    def output(self, name: str, value: Value, shape: tuple[int, ...]) -> None:
        self._add("Reshape", [value, list(shape)], [name])
        self.outputs[name] = shape

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        """An input is a value, None for one that is left out, or a constant: an array, a float or a list of ints."""
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[Value]:
        outputs = [f"{operator}_{len(self.nodes)}_{index}" for index in range(count)]
        self._add(operator, list(inputs), outputs, **attributes)
        return outputs

    def _add(self, operator: str, inputs: list[Any], outputs: list[Value], **attributes: Any) -> None:
        self.nodes.append(Node(operator, list(map(self._value, inputs)), outputs, attributes))

    def _value(self, given: Any) -> Value:
        if given is None or isinstance(given, Value):
            return given or ""
        name = f"constant_{len(self.constants)}"
        if hasattr(given, "shape"):
            self.constants[name] = np.asarray(given, order="C")
        else:
            self.constants[name] = np.array(given, np.float32 if isinstance(given, float) else np.int64)
        return name

    @property
    def weights(self) -> dict[Value, np.ndarray]:
        """The large constants. They share the memory of the arrays that they came from."""
        constants = self.constants.items()
        return {name: each for name, each in constants if each.dtype == np.float32 and each.size >= _FEWEST_WEIGHTS}

    def serialised(
        self, notes: dict[str, str] | None = None, with_weights: bool = True, any_batch: bool = False
    ) -> bytes:
        """Without its `weights`, the graph takes them as inputs, and they are not copied.

        With `any_batch`, a graph for one image runs for each of a batch.
        """
        from onnx import TensorProto, helper, numpy_helper

        def described(shapes: dict[Value, tuple[int, ...]]) -> list[Any]:
            return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]

        outside = {} if with_weights else {name: each.shape for name, each in self.weights.items()}
        inside = [numpy_helper.from_array(each, name) for name, each in self.constants.items() if name not in outside]
        inputs, outputs = described(self._inputs | outside), described(self.outputs)
        nodes = [helper.make_node(node.operator, node.inputs, node.outputs, **node.attributes) for node in self.nodes]
        graph = helper.make_graph(nodes, "vitkit", inputs, outputs, inside)
        if any_batch:
            graph = self._for_each_image(graph)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
        helper.set_model_props(model, notes or {})
        return bytes(model.SerializeToString())

    def _for_each_image(self, body: Any) -> Any:
        from onnx import TensorProto, compose, helper, numpy_helper

        def described(shapes: dict[Value, tuple[int, ...]]) -> list[Any]:
            value = helper.make_tensor_value_info
            return [value(name, TensorProto.FLOAT, ["batch", *shape[1:]]) for name, shape in shapes.items()]

        compose.add_prefix_graph(body, "one_", inplace=True)
        ins, outs = ([f"each_{name}" for name in names] for names in (self._inputs, self.outputs))  # (batch, 1, ...)
        nodes = [
            *(helper.make_node("Unsqueeze", [name, "axis"], [f"each_{name}"]) for name in self._inputs),
            helper.make_node("Scan", ins, outs, body=body, num_scan_inputs=len(ins)),
            *(helper.make_node("Squeeze", [f"each_{name}", "axis"], [name]) for name in self.outputs),
        ]
        axis = numpy_helper.from_array(np.array([1], np.int64), "axis")
        return helper.make_graph(nodes, "batch", described(self._inputs), described(self.outputs), [axis])
