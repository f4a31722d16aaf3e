"""From a PyTorch classifier to ONNX, by following one example through it."""

import io
import json
import warnings
from collections.abc import Mapping, Sequence
from importlib import import_module

import numpy as np
import torch
from torch import Tensor, nn

from ...common.errors import InputError
from ...common.text import plain
from .answers import added_names
from .onnx_graph import Graph, import_onnx

OPSET = 17  # of 2022, the first with LayerNormalization
SCORES = "scores"
INSTEAD = "Use --format safetensors."


def trace(
    model: nn.Module, example: Mapping[str, Tensor], free: Mapping[int, str]
) -> tuple[bytes, list[warnings.WarningMessage]]:
    """The graph, and where a tensor became a constant. `free` names the inputs' open dimensions."""
    file = io.BytesIO()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.onnx.export(
                model,
                tuple(example.values()),
                file,  # type: ignore[arg-type]
                input_names=list(example),
                output_names=[SCORES],
                dynamic_axes=dict.fromkeys(example, free),
                opset_version=OPSET,
                dynamo=False,  # The other exporter needs one more package.
            )
    except Exception as error:
        cause = plain(" ".join(str(error).split()), 200).rstrip(".")
        raise InputError(f"PyTorch cannot write this model as ONNX: {cause}. {INSTEAD}") from error
    return file.getvalue(), [each for each in caught if each.category.__name__ == "TracerWarning"]


@torch.no_grad()
def check_answers(traced: bytes, model: nn.Module, inputs: Mapping[str, Tensor]) -> None:
    """A library's model may keep a size of the example as a constant, so `inputs` have others."""
    try:
        runtime = import_module("onnxruntime")
    except ImportError:  # Writing ONNX does not need it.
        return
    expected, options = model(*inputs.values()).numpy(), runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    try:
        session = runtime.InferenceSession(traced, options, providers=["CPUExecutionProvider"])
        [scores] = session.run([SCORES], {name: each.numpy() for name, each in inputs.items()})
    except Exception as error:
        cause = plain(" ".join(str(error).split()), 200).rstrip(".")
        raise InputError(f"As ONNX, this model does not run: {cause}. {INSTEAD}") from error
    if scores.shape != expected.shape or not np.allclose(scores, expected, rtol=1e-3, atol=1e-3):
        raise InputError(f"As ONNX, this model would give other answers. {INSTEAD}")


def with_answers(traced: bytes, classes: Sequence[str], notes: dict[str, str]) -> bytes:
    """In place of the scores, it gives the columns of `predict`."""
    model = import_onnx().load_from_string(traced)
    del model.graph.output[:]
    graph = Graph(model, names := added_names(classes, ()))
    graph.classify(SCORES, classes, names)
    return graph.finish({"classes": json.dumps(classes)} | notes)
