"""What a site gets from a run: the final model and its own scores.

The scores are computed at the site, and nothing in this module sends them to the server.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn

from ..common import comparison
from ..common.description.table import FILE as DESCRIPTION_FILE
from ..common.messages import HOLDOUT_PREFIX, INITIAL_PREFIX, GlobalModel
from ..common.metric_info import format_scores
from ..common.pretrained.specs import PRETRAINED_FILE, FineTuningSpec
from ..common.safe_csv import csv_bytes
from ..common.shared_tables import Tables, detach_tables
from ..common.statistics.description import with_own_rows
from ..common.tables import schema
from ..common.tables.schema import Schema
from ..common.threshold import THRESHOLD, as_metadata
from ..common.updates.layout import detach_extras
from ..common.updates.weights import encode, select_by_prefix, views_of
from .handler import RequestHandler
from .result_folder import METRICS_FILE, MODEL_FILE
from .score_log import Row, ScoreLog


@dataclass(frozen=True)
class ClientResults:
    """The final model of a run, and one client's scores."""

    model: nn.Module
    history: list[Row]  # A row for each round that the client has scored, and one for the last.
    schema: Schema | None = None  # For a table, the columns that the model reads.
    sites: list[Row] = field(default_factory=list)  # After a comparison, its row of sites.csv.
    tuning: FineTuningSpec | None = None  # For a pretrained model, how it was fine-tuned.
    tables: Tables = field(default_factory=dict)  # Such as the rows of coefficients.csv.
    threshold: float | None = None  # For a rare class. See `common/threshold.py`.


def collect_results(
    handler: RequestHandler,
    final_model: GlobalModel,
    round_number: int,
    *,
    state: bytes | None,
    earlier_scores: ScoreLog | None,
    warn: Callable[[str], None],
) -> ClientResults:
    """Load the final model, and score it on the client's holdout and test set.

    Args:
        handler: The client's request handler, with its model and its data.
        final_model: The last global model.
        round_number: The round that produced that model.
        state: The client's encoded state, which holds any personal tensors.
        earlier_scores: The scores from the rounds and the comparison, if the client has data.
        warn: Shows a warning. An error in scoring is only a warning, so that the model is not lost.
    """
    final_model, tables = detach_tables(final_model)
    if (pooled := tables.get(DESCRIPTION_FILE)) and handler.data.shard:
        tables[DESCRIPTION_FILE] = with_own_rows(pooled, handler.data)
    final_row: Row = {"round": round_number}
    final_model, holdout_model = _split_models(handler, final_model)
    holdout = handler.data.holdout
    if handler.trainer.experiment.fit.is_exact and handler.data.is_too_small(holdout):
        holdout = None  # The fit has used these rows.
    splits = [
        ("holdout", holdout, holdout_model),
        ("test", handler.data.test, final_model),
    ]
    for split, data, model in splits:
        if not data:
            continue
        handler.load_for_scoring(model, state)
        try:
            scores = handler.score(data, round_number, lambda done: None)
        except Exception as error:
            warn(f"Cannot score on this client's {split}: {type(error).__name__}: {error}")
        else:
            final_row |= score_columns(split, len(data), scores)
    handler.load_for_scoring(final_model, state)  # A user's scoring code may have changed it.

    trainer = handler.trainer
    if trainer.model.threshold:
        final_row[THRESHOLD] = trainer.model.threshold
    if lacks_personal_tensors(handler, state):
        warn("This client has no personal tensors of this run, so the model is the global one.")
    history = earlier_scores.history_before(round_number) if earlier_scores else []
    return ClientResults(
        model=trainer.model.module.eval(),
        history=[*history, final_row],
        schema=trainer.task.spec.schema,
        sites=earlier_scores.comparison_rows(round_number) if earlier_scores else [],
        tuning=trainer.task.tuning,
        tables=tables,
        threshold=trainer.model.threshold,
    )


def _split_models(handler: RequestHandler, sent: GlobalModel) -> tuple[GlobalModel, GlobalModel]:
    """Separate the two models that the server may send at the end of a run.

    Returns the final model, and the model to score on the client's held-out rows. They are usually
    the same. But a final regression is fitted on the held-out rows too, so the server also sends a
    second model that has not seen them.
    """
    final = {
        name: tensor
        for name, tensor in sent.tensors.items()
        if not name.startswith((HOLDOUT_PREFIX, INITIAL_PREFIX))
    }
    second = select_by_prefix(sent.tensors, HOLDOUT_PREFIX)
    frozen = handler.trainer.model.frozen
    checksum = frozen.checksum(detach_extras(second)[0]) if second else sent.sha256
    return GlobalModel(final, sent.sha256), GlobalModel(final | second, checksum)


def lacks_personal_tensors(handler: RequestHandler, state: bytes | None) -> bool:
    """Return whether the run has personalized layers, and this client has lost its own."""
    trainer = handler.trainer
    return (
        bool(trainer.model.layout.personal or trainer.strategy.overrides("personal")) and not state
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
            listed = format_scores(scores)
            lines.append(f"On this client's {noun} of {samples:,}: {listed}.")
    return lines or ["This client has no holdout and no test set to score the model on."]


def result_files(results: ClientResults) -> dict[str, bytes]:
    """Return the content of each of a client's result files, by name."""
    columns = list(dict.fromkeys(column for row in results.history for column in row))
    rows = ([row.get(column) for column in columns] for row in results.history)
    contents = {
        MODEL_FILE: encode(views_of(results.model), as_metadata(results.threshold)),
        METRICS_FILE: csv_bytes(columns, rows),
    }
    if results.schema:
        contents[schema.FILE] = results.schema.toml.encode()
    if results.tuning:
        contents[PRETRAINED_FILE] = results.tuning.encode()
    if results.sites:
        contents[comparison.FILE] = comparison.as_csv(results.sites)
    return contents | {name: comparison.as_csv(rows) for name, rows in results.tables.items()}
