"""A pretrained model that was tuned on a table's texts, ready to answer or to be scored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from ...common.device import choose_device, move_model
from ...common.errors import InputError
from ...common.settings import OWN, Experiment, Machine
from ...common.tables.features import texts_in
from ...common.tables.table import Table
from ...common.tasks.table_scores import TableScores
from ...common.tasks.task import Task
from ...common.text import count
from ..reports.stored import Stored
from ..reports.tuned import tuned_model, tuned_task
from .answers import Answers
from .table_model import TableModel

BATCH = 32


@dataclass(frozen=True)
class TextModel(TableModel):
    task: Task

    def predict(self, path: Path, columns: Sequence[str]) -> tuple[Table, Answers, list[str]]:
        table, notes = self._read(path, columns)
        return table, self.answer(self._texts(table)), notes + self._remarks(table)

    @torch.no_grad()
    def answer(self, texts: Sequence[str]) -> Answers:
        numbers = np.empty((len(texts), len(self.schema.classes)))
        order = np.argsort([len(text) for text in texts], kind="stable")  # for less padding
        for start in range(0, len(order), BATCH):
            rows = order[start : start + BATCH]
            numbers[rows] = self.network([texts[row] for row in rows]).cpu().double().softmax(1)
        return Answers(self.schema.classes, numbers)

    def _texts(self, table: Table) -> list[str]:
        return list(texts_in(table, self.schema.columns[0].name)[:, 0])

    def _task(self) -> Task:
        return self.task

    def _remarks(self, table: Table) -> list[str]:
        empty, name = self._texts(table).count(""), self.schema.columns[0].name
        line = f"Warning: {name} is empty in {count(empty, 'row')}, where the answer is a guess."
        return [line] if empty else []


def open_text(stored: Stored, machine: Machine) -> TextModel:
    schema, tuning = stored.schema, stored.tuning
    assert schema and tuning
    if not tuning.base.tokenizer or tuple(schema.classes) != tuning.classes:
        raise InputError(
            f"schema.toml and pretrained.json in {stored.folder} do not go together. Restore them "
            "as one run wrote them."
        )
    torch.set_num_threads(machine.threads)
    settings = {"target": schema.target.name, "text": schema.columns[0].name, "pretrained": OWN}
    scores = TableScores(schema)
    return TextModel(
        schema,
        stored.experiment or Experiment.pick(settings),
        move_model(tuned_model(stored), choose_device(machine)),
        replace(tuned_task(stored), metrics=scores.metrics, pooling=scores),
    )
