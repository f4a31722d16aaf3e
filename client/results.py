"""What a site gets from a run: the final model and its own scores, and the folder that holds them.

The scores are computed at the site, and nothing in this module sends them to the server.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from ..common import comparison
from ..common.errors import FedloomError
from ..common.files import read_small_file, write_atomically
from ..common.messages import GlobalModel, run_tag
from ..common.pretrained.specs import PRETRAINED_FILE, FineTuningSpec
from ..common.privacy import statement
from ..common.safe_csv import csv_bytes
from ..common.tables import schema
from ..common.tables.schema import Schema
from ..common.text import format_number
from ..common.updates.weights import encode, weights_of
from .handler import RequestHandler

MODEL_FILE = "model.safetensors"
METRICS_FILE = "metrics.csv"
RUN_TAG_FILE = ".run"  # Says which run the results in the folder belong to.
RESULT_FILES = (
    MODEL_FILE,
    METRICS_FILE,
    schema.FILE,
    comparison.FILE,
    PRETRAINED_FILE,
    statement.FILE,
)

Row = dict[str, Any]


@dataclass(frozen=True)
class ClientResults:
    """The final model of a run, and one client's scores."""

    model: nn.Module
    history: list[Row]  # A row for each round that the client has scored, and one for the last.
    schema: Schema | None = None  # For a table, the columns that the model reads.
    sites: list[Row] = field(default_factory=list)  # After a comparison, its row of sites.csv.
    tuning: FineTuningSpec | None = None  # For a pretrained model, how it was fine-tuned.


def collect_results(
    handler: RequestHandler,
    final_model: GlobalModel,
    round_number: int,
    *,
    state: bytes | None,
    history: list[Row],
    sites: list[Row],
    warn: Callable[[str], None],
) -> ClientResults:
    """Load the final model, and score it on the client's holdout and test set.

    Args:
        handler: The client's request handler, with its model and its data.
        final_model: The last global model.
        round_number: The round that produced that model.
        state: The client's encoded state, which holds any personal tensors.
        history: The client's scores from earlier rounds.
        sites: The client's row of sites.csv, if it has compared.
        warn: Shows a warning. An error in scoring is only a warning, so that the model is not lost.
    """
    final_row: Row = {"round": round_number}
    for split, data in ("holdout", handler.data.holdout), ("test", handler.data.test):
        if not data:
            continue
        handler.load_for_scoring(final_model, state)
        try:
            scores = handler.score(data, round_number, lambda done: None)
        except Exception as error:
            warn(f"Cannot score on this client's {split}: {type(error).__name__}: {error}")
        else:
            final_row |= score_columns(split, len(data), scores)
    handler.load_for_scoring(final_model, state)  # A user's scoring code may have changed it.

    trainer = handler.trainer
    is_personal = trainer.model.layout.personal or trainer.strategy.overrides("personal")
    if is_personal and not state:
        warn("This client has no personal tensors of this run, so the model is the global one.")
    # A round that was repeated has several rows, of which the last one is kept.
    row_by_round = {row["round"]: row for row in history if row["round"] < round_number}
    return ClientResults(
        model=trainer.model.module.eval(),
        history=[*row_by_round.values(), final_row],
        schema=trainer.task.spec.schema,
        sites=sites,
        tuning=trainer.task.tuning,
    )


def score_columns(split: str, samples: int, scores: dict[str, float]) -> Row:
    """Return the columns of metrics.csv for one split, such as `holdout_loss`."""
    columns = {f"{split}_{metric}": score for metric, score in scores.items()}
    return columns | {f"{split}_samples": samples}


def describe_scores(row: Row) -> list[str]:
    """Return a sentence for each split whose scores are in a row of metrics.csv."""
    lines = []
    for split, noun in ("holdout", "holdout"), ("test", "test set"):
        scores = {
            column.removeprefix(f"{split}_"): value
            for column, value in row.items()
            if column.startswith(split)
        }
        if samples := scores.pop("samples", 0):
            listed = ", ".join(
                f"{metric} {format_number(score)}" if math.isfinite(score) else f"no {metric}"
                for metric, score in scores.items()
            )
            lines.append(f"On this client's {noun} of {samples:,}: {listed}.")
    return lines or ["This client has no holdout and no test set to score the model on."]


def write_results(
    results: ClientResults | None, folder: Path, run: str, privacy_statement: str
) -> None:
    """Write a client's privacy statement to its result folder, and its results if it has any.

    Any results of another run in the folder are first moved to a subfolder.
    """
    tag = run_tag(run).encode()
    tag_file = folder / RUN_TAG_FILE
    try:
        if not (tag_file.exists() and read_small_file(tag_file) == tag):
            _move_results_aside(folder)
        write_atomically(tag_file, tag)
        write_atomically(folder / statement.FILE, privacy_statement.encode(errors="replace"))
        if results:
            _write_model_and_scores(results, folder)
    except OSError as error:
        raise FedloomError(f"Cannot write the results to {folder}: {error.strerror}.") from error


def _move_results_aside(folder: Path) -> None:
    """Move any result files to a new subfolder, such as `earlier-1`."""
    names = [name for name in RESULT_FILES if (folder / name).exists()]
    if not names:
        return
    candidates = (folder / f"earlier-{number}" for number in itertools.count(1))
    subfolder = next(path for path in candidates if not path.exists())
    subfolder.mkdir()
    for name in names:
        (folder / name).rename(subfolder / name)


def _write_model_and_scores(results: ClientResults, folder: Path) -> None:
    columns = list(dict.fromkeys(column for row in results.history for column in row))
    rows = ([row.get(column) for column in columns] for row in results.history)
    write_atomically(folder / MODEL_FILE, encode(weights_of(results.model)))
    write_atomically(folder / METRICS_FILE, csv_bytes(columns, rows))
    if results.schema:
        write_atomically(folder / schema.FILE, results.schema.toml.encode())
    if results.tuning:
        write_atomically(folder / PRETRAINED_FILE, results.tuning.encode())
    if results.sites:
        write_atomically(folder / comparison.FILE, comparison.as_csv(results.sites))
