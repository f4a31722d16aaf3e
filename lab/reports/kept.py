"""A model that a run has kept, ready to score or to answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...common.data.catalog import DATASETS, Dataset, OnProgress, Pixels
from ...common.data.images import ImageSource
from ...common.data.source import whole
from ...common.data.store import Images
from ...common.device import choose_device, move_model
from ...common.errors import InputError
from ...common.settings import Experiment, Machine
from ...common.tasks.origin import origin_of
from ...common.tasks.own_code import OwnCode
from ...common.tasks.problem import load_test
from ...common.tasks.task import EVALUATION_BATCH, Task
from ...common.updates.frozen import Frozen
from ...common.updates.layout import Layout, first_difference
from ...common.updates.weights import Weights, decode, load_weights, weights_of
from ...server.evaluation.scores import best_row
from ...server.storage.checkpoint import Checkpoint, load_checkpoint
from .comparison import find_runs


@dataclass(frozen=True)
class KeptModel:
    round: int
    experiment: Experiment
    dataset: Dataset
    task: Task
    model: nn.Module
    machine: Machine

    def evaluate(self, on_progress: OnProgress) -> tuple[int, dict[str, float]]:
        """The number of test images, and the scores on them."""
        if not (test := load_test(self.experiment, self.dataset, self.machine, on_progress)):
            raise InputError("This run has no test set. Name a folder of images with --test-data.")
        shard, device = whole(test, self.experiment), choose_device(self.machine)
        return len(test), self.task.score(self.model, shard, device, detailed=True)

    @torch.no_grad()
    def probabilities(self, pixels: Pixels) -> Tensor:
        source = ImageSource(self.dataset, Images(pixels, np.zeros(len(pixels), np.int64), ""))
        shard = whole(source, self.experiment)
        batches = shard.batches(EVALUATION_BATCH, choose_device(self.machine))
        return torch.cat([self.model(inputs).softmax(1).cpu() for inputs, _ in batches])


def open_kept(path: Path, which: str, overrides: Mapping[str, Any], machine: Machine) -> KeptModel:
    """`which` is last, best or a round. `overrides` say where the user's files are by now."""
    folder, *others = find_runs([path])
    if others or not (checkpoint := load_checkpoint(folder)):
        raise InputError(f"{path} is not one run's folder. Name one, such as {folder}.")
    experiment = Experiment.pick(checkpoint.settings | dict(overrides))
    name, classes = experiment.data.dataset, checkpoint.classes
    if name not in DATASETS and not classes:
        raise InputError(
            f"{folder} was not trained on a folder of images. Use its model in Python."
        )
    dataset = origin_of(experiment).dataset(classes)

    torch.set_num_threads(machine.threads)
    task = OwnCode().task(experiment, dataset, dataset.classes)
    model, (number, weights) = task.build_model(), _weights(folder, checkpoint, which)
    signature = Layout().signature
    if difference := first_difference(
        signature(weights), signature(weights_of(model)), "the run's"
    ):
        raise InputError(f"{experiment.model.model} is not this run's model: {difference}.")
    load_weights(model, weights)
    move_model(model, choose_device(machine)).eval()
    return KeptModel(number, experiment, dataset, task, model, machine)


def _weights(folder: Path, checkpoint: Checkpoint, which: str) -> tuple[int, Weights]:
    last = checkpoint.state.round
    if which in ("last", str(last)):
        return last, checkpoint.state.weights
    best = best_row(checkpoint.metrics).get("round")
    files = {best: folder / "models/best.safetensors"} if best is not None else {}
    files |= {int(p.stem[6:]): p for p in folder.glob("models/round-*") if p.stem[6:].isdecimal()}
    is_number = which.isdecimal() and len(which) < 20
    number = best if which == "best" else int(which) if is_number else None
    if number is None or number not in files or number > last:
        kept = ", ".join(map(str, sorted({*files, last})))
        raise InputError(
            f"--round is {which[:40]}, and {folder} has kept round {kept}. --keep-every keeps more."
        )
    try:
        weights = decode(files[number].read_bytes())
        if (
            Frozen.of(weights, checkpoint.hashed_apart).checksum(weights)
            != checkpoint.metrics[number]["model_sha256"]
        ):
            raise ValueError("its checksum is wrong")
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"{files[number]} is missing or damaged. Restore it, or use --round last."
        ) from error
    return number, weights
