"""Adding nodes to an ONNX graph, and the outputs that every exported classifier has."""

from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ... import __version__
from ...common.errors import InputError

ML, ML_OPSET = "ai.onnx.ml", 2  # which has LabelEncoder
ROWS = "rows"  # the first dimension of every input and output


def import_onnx() -> ModuleType:
    try:
        import onnx
    except ImportError as error:
        raise InputError("--format onnx needs its extra: pip install '.[export]'.") from error
    module: ModuleType = onnx
    return module


class Graph:
    """Each method adds to `model`, and returns the name of the value that it has made."""

    def __init__(self, model: Any, reserved: Iterable[str]) -> None:
        """`reserved` are the names of the inputs and outputs, which a user has chosen."""
        self.onnx, self.model = import_onnx(), model
        self._reserved, self._made = set(reserved), 0

    def node(self, kind: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output, domain = output or self._name(kind), ML if kind == "LabelEncoder" else ""
        made = self.onnx.helper.make_node(kind, inputs, [output], domain=domain, **attributes)
        self.model.graph.node.append(made)
        return output

    def constant(self, value: Any, dtype: DTypeLike) -> str:
        tensor = self.onnx.numpy_helper.from_array(np.asarray(value, dtype), self._name("Constant"))
        self.model.graph.initializer.append(tensor)
        return str(tensor.name)

    def cast(self, value: str, kind: str) -> str:
        return self.node("Cast", value, to=getattr(self.onnx.TensorProto, kind))

    def column(self, matrix: str, index: int, output: str = "") -> str:
        return self.node("Gather", matrix, self.constant(index, np.int64), axis=1, output=output)

    def input(self, name: str, kind: str) -> str:
        self.model.graph.input.append(self._one_for_each_row(name, kind))
        return name

    def output(self, name: str, kind: str) -> None:
        self.model.graph.output.append(self._one_for_each_row(name, kind))

    def classify(self, scores: str, classes: Sequence[str], names: Sequence[str]) -> None:
        """`names` are those of the prediction and of each class's probability."""
        place = self.node("ArgMax", scores, axis=1, keepdims=0)
        labels = {"keys_int64s": range(len(classes)), "values_strings": classes}
        self.output(self.node("LabelEncoder", place, output=names[0], **labels), "STRING")
        chances = self.node("Softmax", scores, axis=1)
        for index, name in enumerate(names[1:]):
            self.output(self.column(chances, index, name), "FLOAT")

    def finish(self, notes: dict[str, str]) -> bytes:
        """With the oldest IR version that its operators allow, which most runtimes load."""
        helper, model = self.onnx.helper, self.model
        model.opset_import.append(helper.make_opsetid(ML, ML_OPSET))
        model.ir_version = helper.find_min_ir_version_for(model.opset_import)
        model.producer_name, model.producer_version = "fedloom", __version__
        helper.set_model_props(model, notes)
        self.onnx.checker.check_model(model)
        return bytes(model.SerializeToString())

    def _one_for_each_row(self, name: str, kind: str) -> Any:
        element = getattr(self.onnx.TensorProto, kind)
        return self.onnx.helper.make_tensor_value_info(name, element, [ROWS])

    def _name(self, kind: str) -> str:
        while True:
            self._made += 1
            if (name := f"fedloom/{kind}_{self._made}") not in self._reserved:
                return name
