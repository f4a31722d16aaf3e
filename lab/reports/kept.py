"""A model that a run on images or on a task has kept, ready to score or to answer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...common import seeds
from ...common.data.catalog import DATASETS, Dataset, OnProgress, Pixels
from ...common.data.images import ImageSource
from ...common.data.source import whole
from ...common.data.store import Images
from ...common.device import choose_device, move_model, seeded
from ...common.errors import FedloomError, InputError
from ...common.models.outputs import scores_in
from ...common.settings import OWN, PRIVATE, Experiment, Machine
from ...common.tasks.origin import origin_of
from ...common.tasks.own_code import OwnCode
from ...common.tasks.problem import load_test
from ...common.tasks.task import EVALUATION_BATCH, Task
from ...common.tasks.task_file import servers_code
from ...common.updates.layout import Layout, first_difference
from ...common.updates.weights import load_weights, weights_of
from ...server.evaluation.evaluator import refuse_nan, scoring_error
from .stored import Stored
from .tuned import tuned_model, tuned_task


@dataclass(frozen=True)
class KeptModel:
    round: int
    experiment: Experiment
    dataset: Dataset | None  # None if the data is the task's own
    code: OwnCode
    task: Task
    model: nn.Module
    machine: Machine

    def evaluate(self, on_progress: OnProgress) -> tuple[int, dict[str, float]]:
        """The number of test samples, and the scores on them."""
        test = self.code.test or load_test(self.experiment, self.dataset, self.machine, on_progress)
        if not test:
            raise InputError("This run has no test set. Name one with --test-data.")
        shard, device = whole(test, self.experiment), choose_device(self.machine)
        with seeded(seeds.derive(self.experiment.schedule.seed, "scoring", self.round), device):
            try:
                scores = self.task.score(self.model, shard, device, detailed=True)
            except FedloomError:
                raise
            except Exception as error:
                raise scoring_error(error, self.round, self.task) from error
        refuse_nan(shard, scores)
        return len(test), scores

    @torch.no_grad()
    def probabilities(self, pixels: Pixels) -> Tensor:
        assert self.dataset
        source = ImageSource(self.dataset, Images(pixels, np.zeros(len(pixels), np.int64), ""))
        shard = whole(source, self.experiment)
        batches = shard.batches(EVALUATION_BATCH, choose_device(self.machine))
        answers = [scores_in(self.model(batch.content[0])) for batch in batches]
        return torch.cat([scores.softmax(1).cpu() for scores in answers if scores is not None])


def open_kept(stored: Stored, overrides: Mapping[str, Any], machine: Machine) -> KeptModel:
    """`overrides` say where the user's files are by now."""
    folder, checkpoint, weights = stored.folder, stored.checkpoint, stored.weights
    if stored.tuning:
        return _tuned(stored, overrides, machine)
    if not checkpoint:
        raise InputError(
            f"{folder} holds no run, only weights: it has no checkpoint, and no schema.toml as a "
            "table's model has. Name the server's folder, or load the weights in Python."
        )
    assert stored.round is not None
    experiment = Experiment.pick(checkpoint.settings | dict(overrides))
    name, classes = experiment.data.dataset, checkpoint.classes
    # With a test set of its own, it need not read the training data, which may be gone by now.
    elsewhere = experiment.files.test_data and name not in DATASETS
    apart = replace(experiment, data=experiment.data.model_copy(update={"dataset": PRIVATE}))
    code = servers_code(apart if elsewhere else experiment)
    if name not in DATASETS and not (classes or code.data):
        raise InputError(
            f"{folder} was not trained on a folder of images. Name a --task that reads its data, "
            "or use its model in Python."
        )
    dataset = None if code.data else origin_of(experiment).dataset(classes)

    torch.set_num_threads(machine.threads)
    known = dataset or code.test
    task = code.task(experiment, dataset, known.classes if known else ())
    model = task.initial_model(experiment.schedule.seed)
    signature = Layout().signature
    if difference := first_difference(
        signature(weights), signature(weights_of(model)), "the run's"
    ):
        named = experiment.files.task or experiment.model.model
        raise InputError(f"{named} is not this run's model: {difference}.")
    load_weights(model, weights)
    move_model(model, choose_device(machine)).eval()
    return KeptModel(stored.round, experiment, dataset, code, task, model, machine)


def _tuned(stored: Stored, overrides: Mapping[str, Any], machine: Machine) -> KeptModel:
    """A site's folder has no settings, and pretrained.json says all that is needed of them."""
    tuning, checkpoint = stored.tuning, stored.checkpoint
    assert tuning
    if not tuning.read_as:
        raise InputError(
            f"{stored.folder} was trained on a program's own data, and fedloom does not know how "
            "that is read. Export it with --format safetensors, and use it in Python."
        )
    settings = checkpoint.settings if checkpoint else {"dataset": PRIVATE, "pretrained": OWN}
    experiment = Experiment.pick(settings | dict(overrides))
    dataset = replace(origin_of(experiment).dataset(tuning.classes), shape=tuning.read_as)
    torch.set_num_threads(machine.threads)
    model = move_model(tuned_model(stored), choose_device(machine))
    task = tuned_task(stored)
    return KeptModel(stored.round or 0, experiment, dataset, OwnCode(), task, model, machine)
