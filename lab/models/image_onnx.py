"""An image classifier as ONNX, from the pixels to the answer."""

import torch
from torch import Tensor, nn

from ...common.errors import InputError
from ...common.models.outputs import scores_in
from ...common.settings import MODEL_NAMES
from ...common.settings.model import is_torchvision
from ..reports.kept import KeptModel
from .onnx_graph import ROWS, import_onnx
from .tracing import INSTEAD, check_answers, trace, with_answers

INPUT = "image"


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
    import_onnx()
    if not kept.dataset or kept.code.training_step:
        raise InputError(
            "This run's task prepares the model's inputs with its own code, which fedloom cannot "
            f"put into ONNX. {INSTEAD}"
        )
    classes, shape, model = kept.dataset.classes, kept.dataset.shape, FromPixels(kept).eval()
    name = kept.experiment.model.model
    is_provided = kept.task.tuning or name in MODEL_NAMES or is_torchvision(name)
    is_own = kept.code.build_model or not is_provided
    traced, doubts = trace(model, {INPUT: torch.zeros(2, *shape, dtype=torch.uint8)}, {0: ROWS})
    # A trace keeps only the way that the example took. Ours branch on nothing that changes.
    if is_own and doubts:
        raise InputError(
            f"{doubts[0].filename}, line {doubts[0].lineno} turns a tensor into a Python value, "
            "which ONNX would keep as a constant. Write x.shape[0] for len(x), and torch.where "
            "for an if. Or use --format safetensors."
        )
    if kept.task.tuning:
        check_answers(traced, model, {INPUT: torch.randint(256, (3, *shape), dtype=torch.uint8)})
    return with_answers(traced, classes, {})
