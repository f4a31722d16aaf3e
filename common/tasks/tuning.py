"""The task of tuning a pretrained model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ..data.catalog import DATASETS, Dataset
from ..errors import InputError
from ..pretrained.base import Base, Tuning
from ..pretrained.classifier import Classifier
from ..settings import Experiment
from ..tables.schema import Schema
from .sgd import optimizer_for
from .table_scores import TableScores
from .task import Task

# A new head has further to go than weights that are nearly right, so its rate is this much higher.
HEAD_RATES = {"head": 1, "lora": 10, "all": 100}


def refuse_other_kind(name: str, base: Base, is_text: bool) -> None:
    if base.tokenizer and not is_text:
        raise InputError(
            f"{name} reads texts. Give it a table, with --text COLUMN --target COLUMN."
        )
    if is_text and not base.tokenizer:
        raise InputError(f"{name} takes images, and the data is a table. Choose a text encoder.")


def tuning_task(
    experiment: Experiment, base: Base, dataset: Dataset | Schema | None, classes: Sequence[str]
) -> Task:
    model, name = experiment.model, str(experiment.model.pretrained)
    refuse_other_kind(name, base, isinstance(dataset, Schema))
    shape = dataset.shape if isinstance(dataset, Dataset) else None
    keeps_side = shape and base.takes_any_side and experiment.data.dataset not in DATASETS
    tuning = Tuning(
        base=base,
        name=name,
        classes=tuple(classes),
        tune=model.tune or "head",
        lora_rank=model.lora_rank,
        lora_freeze_a=model.lora_freeze_a,
        side=experiment.data.image_size if keeps_side else base.side,
        read_as=shape,
    )
    optimizer = partial(optimizer_for, head_rate=HEAD_RATES[tuning.tune])
    task = Task(partial(Classifier, tuning), None, {}, optimizer, classes, tuning=tuning)
    if isinstance(dataset, Schema):
        return replace(task, metrics=(scores := TableScores(dataset)).metrics, pooling=scores)
    return task
