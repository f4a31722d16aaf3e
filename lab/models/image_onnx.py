"""An image classifier as ONNX, from the pixels to the answer."""

import io
import json
import warnings

import torch
from torch import Tensor, nn

from ...common.errors import InputError
from ...common.models.outputs import scores_in
from ...common.settings import MODEL_NAMES
from ...common.settings.model import is_torchvision
from ...common.text import plain
from ..reports.kept import KeptModel
from .answers import added_names
from .onnx_graph import ROWS, Graph, import_onnx

OPSET = 17  # of 2022, the first with LayerNormalization
INPUT, SCORES = "image", "scores"
INSTEAD = "Use --format safetensors."


class FromPixels(nn.Module):
    """It takes bytes by height, width and channel, and normalises them as the run did."""

    def __init__(self, kept: KeptModel) -> None:
        super().__init__()
        assert kept.dataset
        normalize, self.model = kept.experiment.training.normalize, kept.model.cpu()
        figures = (kept.dataset.mean, kept.dataset.std) if normalize else ([0.0], [1.0])
        self.mean, self.std = (255 * torch.tensor(values) for values in figures)

    def forward(self, pixels: Tensor) -> Tensor | None:
        inputs = ((pixels.float() - self.mean) / self.std).permute(0, 3, 1, 2)
        return scores_in(self.model(inputs.contiguous()))


def image_onnx(kept: KeptModel) -> bytes:
    onnx = import_onnx()
    if not kept.dataset or kept.code.training_step:
        raise InputError(
            "This run's task prepares the model's inputs with its own code, which fedloom cannot "
            f"put into ONNX. {INSTEAD}"
        )
    model, classes = onnx.load_from_string(_traced(kept)), kept.dataset.classes
    del model.graph.output[:]
    graph = Graph(model, names := added_names(classes, ()))
    graph.classify(SCORES, classes, names)
    return graph.finish({"classes": json.dumps(classes)})


def _traced(kept: KeptModel) -> bytes:
    assert kept.dataset
    file, example = io.BytesIO(), torch.zeros(2, *kept.dataset.shape, dtype=torch.uint8)
    name = kept.experiment.model.model
    is_own = kept.code.build_model or not (name in MODEL_NAMES or is_torchvision(name))
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.onnx.export(
                FromPixels(kept).eval(),
                (example,),
                file,  # type: ignore[arg-type]
                input_names=[INPUT],
                output_names=[SCORES],
                dynamic_axes={INPUT: {0: ROWS}},
                opset_version=OPSET,
                dynamo=False,  # The other exporter needs one more package.
            )
    except Exception as error:
        cause = plain(" ".join(str(error).split()), 200).rstrip(".")
        raise InputError(f"PyTorch cannot write this model as ONNX: {cause}. {INSTEAD}") from error
    # A trace keeps only the way that the example took. Ours branch on nothing that changes.
    doubts = [each for each in caught if each.category.__name__ == "TracerWarning"]
    if is_own and doubts:
        raise InputError(
            f"{doubts[0].filename}, line {doubts[0].lineno} turns a tensor into a Python value, "
            "which ONNX would keep as a constant. Write x.shape[0] for len(x), and torch.where "
            "for an if. Or use --format safetensors."
        )
    return file.getvalue()
