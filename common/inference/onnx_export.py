"""The code for ONNX export that models for images, tables and texts share.

`GraphBuilder` adds nodes to a graph by hand. `trace` converts a PyTorch classifier with
`torch.export`, and `check_trace` compares the result with PyTorch. Every exported classifier has
one output for each column that `fedloom predict` adds.
"""

import json
import traceback
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import InputError
from ..text import sanitize
from ..threshold import logit
from .predictions import output_names

ML_DOMAIN = "ai.onnx.ml"  # the set of operators that has LabelEncoder
ML_OPSET = 2
TRACE_OPSET = 18  # released in 2022, and the oldest that PyTorch's exporter writes
ROWS = "rows"  # the name of the first dimension of every input and output
SCORES = "scores"  # the name of a traced model's output
USE_SAFETENSORS = "Use --format safetensors."


def import_onnx(name: str = "onnx") -> ModuleType:
    """Import a package of the `export` extra, or raise InputError that says how to install it."""
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError("--format onnx needs its extra: pip install '.[export]'.") from error


class GraphBuilder:
    """Adds nodes to an ONNX model. ONNX refers to values by name, so methods take and return names.

    `reserved_names` are the names of the model's inputs and outputs. They come from the user's
    columns and classes, so generated names must avoid them.
    """

    def __init__(self, model: Any, reserved_names: Iterable[str]) -> None:
        self._onnx = import_onnx()
        self._model = model
        self._reserved_names = set(reserved_names)
        self._name_count = 0

    def node(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Add an ONNX operator to the graph, and return the name of its output."""
        output = output or self._new_name(operator)
        domain = ML_DOMAIN if operator == "LabelEncoder" else ""
        node = self._onnx.helper.make_node(operator, inputs, [output], domain=domain, **attributes)
        self._model.graph.node.append(node)
        return output

    def constant(self, value: Any, dtype: DTypeLike) -> str:
        """Add a constant tensor to the graph, and return its name."""
        name = self._new_name("Constant")
        tensor = self._onnx.numpy_helper.from_array(np.asarray(value, dtype), name)
        self._model.graph.initializer.append(tensor)
        return name

    def cast(self, value: str, element_type: str) -> str:
        """Add a node that converts `value` to an ONNX element type, such as "FLOAT"."""
        return self.node("Cast", value, to=getattr(self._onnx.TensorProto, element_type))

    def column(self, matrix: str, index: int, output: str = "") -> str:
        """Add a node that selects one column of a matrix."""
        return self.node("Gather", matrix, self.constant(index, np.int64), axis=1, output=output)

    def add_input(self, name: str, element_type: str) -> str:
        """Declare a graph input that has one value for each row, and return its name."""
        self._model.graph.input.append(self._vector_info(name, element_type))
        return name

    def add_output(self, name: str, element_type: str) -> None:
        """Declare a graph output that has one value for each row."""
        self._model.graph.output.append(self._vector_info(name, element_type))

    def add_classifier_outputs(
        self,
        scores: str,
        classes: Sequence[str],
        names: Sequence[str],
        threshold: float | None = None,
    ) -> None:
        """Add graph outputs for the predicted class and for the probability of each class.

        `names` are the names of these outputs, in that order.
        """
        prediction_name, *probability_names = names
        ranked = scores
        if threshold:
            ranked = self.node("Sub", scores, self.constant([0, logit(threshold)], np.float32))
        best_index = self.node("ArgMax", ranked, axis=1, keepdims=0)
        prediction = self.node(
            "LabelEncoder",
            best_index,
            output=prediction_name,
            keys_int64s=range(len(classes)),
            values_strings=classes,
        )
        self.add_output(prediction, "STRING")
        probabilities = self.node("Softmax", scores, axis=1)
        for index, name in enumerate(probability_names):
            self.add_output(self.column(probabilities, index, name), "FLOAT")

    def serialize(self, metadata: dict[str, str]) -> bytes:
        """Validate the ONNX model, and return the content of its file."""
        helper = self._onnx.helper
        model = self._model
        model.opset_import.append(helper.make_opsetid(ML_DOMAIN, ML_OPSET))
        # The oldest IR version that the operators allow is the one that most runtimes can load.
        model.ir_version = helper.find_min_ir_version_for(model.opset_import)
        model.producer_name = "fedloom"
        model.producer_version = version("fedloom")
        helper.set_model_props(model, metadata)
        self._onnx.checker.check_model(model)
        return bytes(model.SerializeToString())

    def _vector_info(self, name: str, element_type: str) -> Any:
        type_code = getattr(self._onnx.TensorProto, element_type)
        return self._onnx.helper.make_tensor_value_info(name, type_code, [ROWS])

    def _new_name(self, operator: str) -> str:
        while True:
            self._name_count += 1
            name = f"fedloom/{operator}_{self._name_count}"
            if name not in self._reserved_names:
                return name


def trace(
    model: nn.Module, example: Mapping[str, Tensor], dynamic_axes: Mapping[int, str]
) -> bytes:
    """Convert a PyTorch model to a serialized ONNX graph, by running `example` through it.

    `dynamic_axes` names the dimensions of the inputs that may vary. The model has to take any
    number of rows, and may limit the other dimensions.
    """
    import_onnx("onnxscript")
    rows, limited = torch.export.Dim(ROWS), torch.export.Dim.DYNAMIC
    sizes = {axis: rows if name == ROWS else limited for axis, name in dynamic_axes.items()}
    len_finder = _LenFinder()
    try:
        # torch.onnx.export would do this too, but it fixes a size that cannot vary and carries on.
        with len_finder:
            program = torch.export.export(
                model, tuple(example.values()), dynamic_shapes=[sizes] * len(example), strict=False
            )
        converted = torch.onnx.export(
            program,
            input_names=list(example),
            output_names=[SCORES],
            # This only names the dimensions. The other inputs share those of the first.
            dynamic_shapes=[dict(dynamic_axes)] + [None] * (len(example) - 1),
            opset_version=TRACE_OPSET,
            verbose=False,
        )
        assert converted
        # The exporter's notes on each node hold the paths of this machine's files.
        import_onnx("onnx_ir.passes.common").ClearMetadataAndDocStringPass()(converted.model)
        return bytes(converted.model_proto.SerializeToString())
    except Exception as error:
        place = len_finder.place
        if isinstance(error, torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode):
            place = _last_place_in_model(traceback.extract_tb(error.__traceback__))
        if not place:
            raise _export_error("PyTorch cannot write this model as ONNX", error) from error
        raise InputError(
            f"{place} turns a tensor into a Python value, which ONNX would keep as a constant. "
            "Write x.shape[0] for len(x), and torch.where for an if. Or use --format safetensors."
        ) from error


class _LenFinder(TorchFunctionMode):
    """Records where a model calls `len` on a dynamic dimension, which breaks ONNX export.

    PyTorch's own error does not give that place.
    """

    place = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__len__ and isinstance(args[0].shape[0], torch.SymInt):
            self.place = self.place or _last_place_in_model(traceback.extract_stack())
        return func(*args, **(kwargs or {}))


def _last_place_in_model(stack: traceback.StackSummary) -> str:
    """Return the file and line of the innermost call that is neither PyTorch's nor this file's."""
    for frame in reversed(stack):
        file = Path(frame.filename)
        if file != Path(__file__) and not file.is_relative_to(Path(torch.__file__).parent):
            return f"{file}, line {frame.lineno}"
    return ""


@torch.no_grad()
def check_trace(traced: bytes, model: nn.Module, inputs: Mapping[str, Tensor]) -> None:
    """Raise InputError unless a traced ONNX graph gives the same scores as the PyTorch model.

    Tracing can keep a branch that suits only the example, so `inputs` should have other sizes.
    """
    expected = model(*inputs.values()).numpy()
    try:
        scores = _run_graph(traced, {name: tensor.numpy() for name, tensor in inputs.items()})
    except Exception as error:
        raise _export_error("As ONNX, this model does not run", error) from error
    if scores.shape != expected.shape or not np.allclose(scores, expected, rtol=1e-3, atol=1e-3):
        raise InputError(f"As ONNX, this model would give other answers. {USE_SAFETENSORS}")


def finish_classifier(traced: bytes, classes: Sequence[str], metadata: dict[str, str]) -> bytes:
    """Replace a traced classifier's raw scores with its predicted class and its probabilities."""
    model = import_onnx().load_from_string(traced)
    del model.graph.output[:]
    names = output_names(classes)
    graph = GraphBuilder(model, reserved_names=names)
    graph.add_classifier_outputs(SCORES, classes, names)
    return graph.serialize({"classes": json.dumps(classes)} | metadata)


def _run_graph(traced: bytes, inputs: dict[str, NDArray[Any]]) -> NDArray[Any]:
    """Run a traced ONNX graph in onnxruntime, or else in onnx's slower reference implementation."""
    try:
        runtime = import_module("onnxruntime")
    except ImportError:
        session = import_module("onnx.reference").ReferenceEvaluator(traced)
    else:
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # fatal errors only
        options.intra_op_num_threads = torch.get_num_threads()
        session = runtime.InferenceSession(traced, options, providers=["CPUExecutionProvider"])
    [scores] = session.run([SCORES], inputs)
    return np.asarray(scores)


def _export_error(problem: str, error: Exception) -> InputError:
    """Return a one-line InputError that quotes the start of a library's long error message."""
    cause = sanitize(" ".join(str(error).split()), 200).rstrip(".")
    return InputError(f"{problem}: {cause}. {USE_SAFETENSORS}")
