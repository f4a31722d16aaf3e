"""Classify image files with a trained model, and export an image classifier to ONNX."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..data.catalog import ImageDatasetSpec, Pixels
from ..data.image_batches import ImageSource
from ..data.image_cache import DecodedImages
from ..data.image_files import read_images
from ..data.image_folders import bit_depth_converter, find_images
from ..data.listed_images import is_listed, shared_bit_depth
from ..data.source import as_test_shard
from ..device import choose_device, move_model
from ..errors import InputError
from ..files import user_path
from ..models.user_models import find_logits
from ..pretrained.specs import FineTuningSpec
from ..settings import Experiment
from ..tables.reading import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES
from .export_instructions import image_onnx_instructions
from .onnx_export import ROWS, check_trace, finish_classifier, import_onnx, trace
from .predictions import InferenceRequest, OnnxExport, Predictions
from .pretrained_export import merge_lora

BATCH_SIZE = 128
INPUT_NAME = "image"
TABLE_SUFFIXES = {".csv", ".tsv", *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES}


def predict_images(
    model: nn.Module, dataset: ImageDatasetSpec, experiment: Experiment, request: InferenceRequest
) -> Predictions:
    """Classify the image files, and the images in the folders, given to `fedloom predict`."""
    request.refuse_columns()
    files = _find_images(request.inputs)
    # These images are not trained on, so they may share a scale even under record DP.
    shared = replace(dataset, isolates_records=False)
    if is_listed(dataset):
        scale = shared_bit_depth(files, shared)
    else:
        scale = bit_depth_converter(files, dataset.root or experiment.files.test_data, shared)
    spill_dir = request.machine.cache_dir if dataset.may_stay_on_disk else None
    pixels = read_images(files, dataset.shape, scale, spill_dir=spill_dir, resize=dataset.resize)
    device = choose_device(request.machine)
    probabilities = _classify(move_model(model, device), pixels, dataset, experiment, device)
    names = [str(file) for file in files]
    return Predictions.for_items(
        "image", names, dataset.classes, probabilities.double().numpy(), notes=scale.notes
    )


def _find_images(arguments: Sequence[str]) -> list[Path]:
    """Return the files that the command's arguments name, with folders replaced by their images."""
    files: list[Path] = []
    for path in map(user_path, arguments):
        files += find_images(path) if path.is_dir() else [path]
    if not files:
        raise InputError(f"There is no image in {user_path(arguments[0])}.")
    for file in files:
        if file.suffix.lower() in TABLE_SUFFIXES:
            raise InputError(f"{file} is a table, and this run was trained on images. Name those.")
    return files


@torch.no_grad()
def _classify(
    model: nn.Module,
    pixels: Pixels,
    dataset: ImageDatasetSpec,
    experiment: Experiment,
    device: torch.device,
) -> Tensor:
    """Return the class probabilities of each image, which is prepared as a test image would be."""
    unused_labels = np.zeros(len(pixels), np.int64)
    shard = as_test_shard(
        ImageSource(dataset, DecodedImages(pixels, unused_labels, "")), experiment
    )
    batch_scores = [
        find_logits(model(batch.content[0])) for batch in shard.batches(BATCH_SIZE, device)
    ]
    # A model that ends in .squeeze() drops the batch dimension of a single image.
    rows = [scores.reshape(-1, scores.shape[-1]) for scores in batch_scores if scores is not None]
    return torch.cat([scores.softmax(1).cpu() for scores in rows])


class RawPixelClassifier(nn.Module):
    """Wraps an image classifier so that it takes uint8 pixels, and normalizes them as the run did.

    The input has the shape [rows, height, width, channels].
    """

    def __init__(self, model: nn.Module, dataset: ImageDatasetSpec, normalize: bool) -> None:
        super().__init__()
        self.model = model
        self.mean = 255 * torch.tensor(dataset.mean if normalize else [0.0])
        self.std = 255 * torch.tensor(dataset.std if normalize else [1.0])

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the class scores for a batch of raw images."""
        inputs = ((pixels.float() - self.mean) / self.std).permute(0, 3, 1, 2)
        scores = find_logits(self.model(inputs.contiguous()))
        assert scores is not None, "the model returns no class scores"
        return scores.reshape(-1, scores.shape[-1])  # The model may end in .squeeze().


def image_onnx(
    model: nn.Module,
    dataset: ImageDatasetSpec,
    experiment: Experiment,
    out: Path,
    *,
    tuning: FineTuningSpec | None = None,
) -> OnnxExport:
    """Export an image classifier to ONNX, from raw pixels to the predicted class.

    `tuning` is given for a pretrained model. `out` is only quoted in the instructions.
    """
    import_onnx()
    if tuning:
        merge_lora(model)
    wrapped = RawPixelClassifier(model, dataset, experiment.training.normalize).eval()
    example = {INPUT_NAME: torch.zeros(2, *dataset.shape, dtype=torch.uint8)}
    traced = trace(wrapped, example, {0: ROWS})
    for rows in 1, 3:
        other_batch = torch.randint(256, (rows, *dataset.shape), dtype=torch.uint8)
        check_trace(traced, wrapped, {INPUT_NAME: other_batch})

    height, width, channels = dataset.shape
    instructions = [f"Its input is image: uint8, of shape [rows, {height}, {width}, {channels}]."]
    if tuning:
        instructions += image_onnx_instructions(tuning, out)
    return OnnxExport(finish_classifier(traced, dataset.classes, {}), instructions)
